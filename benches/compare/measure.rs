//! Runs contenders in turns, so that the machine's moods fall on all alike, and prints the result.

use hdrhistogram::Histogram;

/// Returns nanoseconds, and may record single latencies as well.
type Sample = Box<dyn FnMut(&mut Histogram<u64>) -> f64>;

pub struct Entry {
    pub name: String,
    sample: Sample,
}

impl Entry {
    pub fn new(name: &str, sample: impl FnMut(&mut Histogram<u64>) -> f64 + 'static) -> Self {
        Self { name: name.to_owned(), sample: Box::new(sample) }
    }

    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }
}

pub struct Figure {
    pub name: String,
    pub median: f64,
    /// The interquartile range, as a share of the median.
    pub spread: f64,
    pub latencies: Histogram<u64>,
}

/// The figures of `entries`, in their order, after one round to warm up.
pub fn race(rounds: usize, mut entries: Vec<Entry>) -> Vec<Figure> {
    let histogram = || Histogram::new(3).unwrap();
    entries.iter_mut().for_each(|entry| _ = (entry.sample)(&mut histogram()));
    let mut results: Vec<_> = entries.iter().map(|_| (Vec::new(), histogram())).collect();
    for round in 0..rounds {
        for turn in 0..entries.len() {
            let index = (round + turn) % entries.len();
            let (samples, latencies) = &mut results[index];
            samples.push((entries[index].sample)(latencies));
        }
    }
    let figures = entries.into_iter().zip(results).map(|(entry, (mut samples, latencies))| {
        samples.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quartile| samples[rounds * quartile / 4]);
        Figure { name: entry.name, median, spread: (high - low) / median, latencies }
    });
    figures.collect()
}

pub const HEADER: &str = "\
| Case | Contender | Median | Spread | p99 | p99.9 | Time over ours |
| --- | --- | ---: | ---: | ---: | ---: | ---: |";

/// Ours comes first.
pub fn print(case: &str, figures: &[Figure]) {
    for (row, Figure { name, median, spread, latencies }) in figures.iter().enumerate() {
        let case = if row == 0 { format!("`{case}`") } else { String::new() };
        let [p99, p999] = [0.99, 0.999].map(|quantile| match latencies.len() {
            0 => String::new(),
            _ => duration(latencies.value_at_quantile(quantile) as f64),
        });
        let ratio = median / figures[0].median;
        let (median, spread) = (duration(*median), spread * 100.0);
        println!(
            "| {case:24} | {name:17} | {median:>8} | {spread:>3.0}% | {p99:>8} | {p999:>8} \
             | {ratio:>7.2} |"
        );
    }
}

fn duration(nanos: f64) -> String {
    let (value, unit) = if nanos < 1000.0 { (nanos, "ns") } else { (nanos / 1000.0, "µs") };
    let decimals = [10.0, 100.0].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$} {unit}")
}
