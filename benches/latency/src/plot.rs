//! Draws lines on logarithmic axes, as SVG.

use std::error::Error;
use std::path::Path;

use hdrhistogram::Histogram;
use plotters::prelude::*;

#[derive(Debug)]
pub struct Plot<'a> {
    pub title: &'a str,
    pub x_axis: &'a str,
    pub x_label: fn(f64) -> String,
    pub y_axis: &'a str,
    pub lines: Vec<(String, Vec<(f64, f64)>)>,
}

const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(90, 90, 90),
];

impl<'a> Plot<'a> {
    /// Each histogram of nanoseconds by percentile, up to the one that is slower than all but one in
    /// ten to the power of `nines`.
    pub fn of_percentiles<'h>(
        title: &'a str,
        nines: u32,
        histograms: impl IntoIterator<Item = (&'h str, &'h Histogram<u64>)>,
    ) -> Self {
        let line = |(name, histogram): (&str, &Histogram<u64>)| {
            // On a logarithmic axis, "one in n is slower" spreads the tail out.
            let one_in = (0..=10 * nines).map(|step| 10_f64.powf(f64::from(step) / 10.0));
            let at = |n: f64| histogram.value_at_quantile(1.0 - 1.0 / n).max(1) as f64;
            (name.to_owned(), one_in.map(|n| (n, at(n))).collect())
        };
        Self {
            title,
            x_axis: "percentile",
            x_label: |one_in| ((1e6 - 1e6 / one_in).round() / 1e4).to_string(),
            y_axis: "ns",
            lines: histograms.into_iter().map(line).collect(),
        }
    }

    pub fn save(&self, path: &Path) -> Result<(), Box<dyn Error + Send + Sync>> {
        let range = |axis: fn(&(f64, f64)) -> f64| {
            let values = self.lines.iter().flat_map(|(_, points)| points).map(axis);
            values.fold((f64::MAX, f64::MIN), |(low, high), v| (low.min(v), high.max(v)))
        };
        let ((left, right), (bottom, top)) = (range(|point| point.0), range(|point| point.1));
        let canvas = SVGBackend::new(path, (720, 420)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas)
            .caption(self.title, ("sans-serif", 20))
            .margin(28)
            .x_label_area_size(44)
            .y_label_area_size(96)
            .build_cartesian_2d(
                (left..right).log_scale(),
                (bottom / 2.0..top * 40.0).log_scale(),
            )?;
        (chart.configure_mesh().max_light_lines(0).label_style(("sans-serif", 15)))
            .x_desc(self.x_axis)
            .y_desc(self.y_axis)
            .x_label_formatter(&|&x| (self.x_label)(x))
            .y_label_formatter(&|y| format!("{y:.0}"))
            .draw()?;
        for ((name, points), colour) in self.lines.iter().zip(COLOURS) {
            let style = colour.stroke_width(2);
            (chart.draw_series(LineSeries::new(points.iter().copied(), style))?.label(name))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        (chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft))
            .label_font(("sans-serif", 15))
            .background_style(WHITE)
            .draw()?;
        Ok(canvas.present()?)
    }
}
