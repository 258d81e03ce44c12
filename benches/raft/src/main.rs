//! Whole commits through syncrep, openraft and raft-rs, on the same disks, and linearizable reads. See docs/performance.md.
//!
//! ```text
//! cargo run --release --manifest-path benches/raft/Cargo.toml [-- [memory|1ms|files].. [CLIENTS].. [CONTENDER]..]
//! cargo run --release --manifest-path benches/raft/Cargo.toml -- reads
//! ```
//!
//! Arguments pick some of the rows and columns. `TMPDIR` says where the files go.

mod disk;
mod group_commit;
mod limit;
mod measure;
mod open_raft;
mod ours;
mod raft_rs;
mod reads;
mod wire;

use std::process::ExitCode;
use std::time::Duration;

use crate::disk::{Disk, Files, Memory, Modelled};
use crate::group_commit::Tuning;
use crate::measure::{Figures, Trial, run};

const ROUNDS: usize = 15;
const ROUND: Duration = Duration::from_millis(300);
const TUNING_ROUND: Duration = Duration::from_millis(80);
const CONTENDERS: [&str; 4] = ["syncrep", "openraft", "raft-rs", "limit"];

type Contender = fn(Trial) -> Figures;

fn contenders<D: Disk>() -> [Contender; 4] {
    [
        run::<D, ours::Ours>,
        run::<D, open_raft::OpenRaft>,
        run::<D, raft_rs::RaftRs>,
        limit::run::<D>,
    ]
}

fn main() -> ExitCode {
    // By default Linux lets a sleep end 50 µs late. Elsewhere there is no such file.
    let _ = std::fs::write("/proc/self/timerslack_ns", "1");
    let disks = [
        ("memory", contenders::<Memory>()),
        ("1ms", contenders::<Modelled>()),
        ("files", contenders::<Files>()),
    ];
    let arguments = Vec::from_iter(std::env::args().skip(1));
    if arguments == ["reads"] {
        println!("| Readers | {} | Ours over the better rival |", reads::HEADINGS);
        println!("|{}", " ---: |".repeat(6));
        for readers in [1, 64, 4096] {
            println!("| {readers} | {} |", race(reads::CONTENDERS.map(Some), readers));
        }
        return ExitCode::SUCCESS;
    }
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let crowds = Vec::from_iter(
        arguments.iter().filter_map(|it| it.parse().ok().filter(|&n: &usize| n > 0)),
    );
    let (named_disks, named_contenders) = (
        disks.iter().filter(|it| has(it.0)).count(),
        CONTENDERS.into_iter().filter(|it| has(it)).count(),
    );
    if crowds.len() + named_disks + named_contenders != arguments.len() {
        eprintln!(
            "expected reads, or any of memory, 1ms and files; of {CONTENDERS:?}; and numbers of clients"
        );
        return ExitCode::from(2);
    }

    println!(
        "| Disk | Clients | syncrep | openraft | raft-rs | Limit | Ours over the better rival |"
    );
    println!("| --- | ---: | ---: | ---: | ---: | ---: | ---: |");
    for (disk, all) in disks.into_iter().filter(|disk| named_disks == 0 || has(disk.0)) {
        let contenders = std::array::from_fn(|index| {
            Some(all[index]).filter(|_| named_contenders == 0 || has(CONTENDERS[index]))
        });
        for &clients in if crowds.is_empty() { &[1, 64, 4096] } else { &crowds[..] } {
            println!("| {disk} | {clients} | {} |", race(contenders, clients));
        }
    }
    println!("\nEach cell has thousands of commits a second, and the p50 and p99 in µs.");
    ExitCode::SUCCESS
}

/// The contenders take turns, and each rival has the tuning that did best in a few short rounds.
fn race(contenders: [Option<Contender>; 4], clients: usize) -> String {
    let run = |index: usize, time, tuning| {
        contenders[index].map(|run| run(Trial { clients, time, tuning })).unwrap_or_default()
    };
    let best_tuning = |index: usize| {
        let rates: [_; 5] = std::array::from_fn(|_| {
            Tuning::ALL.map(|tuning| run(index, TUNING_ROUND, tuning).rate)
        });
        let rate = |&choice: &usize| median(rates.map(|round| round[choice])) as u64;
        Tuning::ALL[(0..Tuning::ALL.len()).max_by_key(rate).unwrap()]
    };
    let tunings = [Tuning::ALL[0], best_tuning(1), best_tuning(2), Tuning::ALL[0]];
    let rounds: [[Figures; 4]; ROUNDS] = std::array::from_fn(|round| {
        let mut figures = [Figures::default(); 4];
        for index in (0..4).map(|turn| (turn + round) % 4) {
            figures[index] = run(index, ROUND, tunings[index]);
        }
        figures
    });
    let [ours, open_raft, raft_rs, limit] = [0, 1, 2, 3].map(|index| Figures {
        rate: median(rounds.map(|round| round[index].rate)),
        p50: median(rounds.map(|round| round[index].p50)),
        p99: median(rounds.map(|round| round[index].p99)),
    });
    let better = if open_raft.rate > raft_rs.rate { 1 } else { 2 };
    let ratio = median(rounds.map(|round| round[0].rate / round[better].rate));
    format!("{ours} | {open_raft} | {raft_rs} | {limit} | {ratio:.2}")
}

fn median<const N: usize>(mut values: [f64; N]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[N / 2]
}
