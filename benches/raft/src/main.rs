//! Whole commits through syncrep, openraft and raft-rs, on the same disks. See docs/performance.md.
//!
//! ```text
//! cargo run --release --manifest-path benches/raft/Cargo.toml [-- [memory|1ms|files].. [CLIENTS].. [NAME]]
//! ```
//!
//! With the name of a contender, only that is run, as for a profile. `TMPDIR` says where the files go.

mod disk;
mod group_commit;
mod limit;
mod measure;
mod open_raft;
mod ours;
mod raft_rs;
mod wire;

use std::process::ExitCode;
use std::time::Duration;

use crate::disk::{Disk, Files, Memory, Modelled};
use crate::group_commit::Tuning;
use crate::measure::{Figures, Trial, run};

const ROUNDS: usize = 9;
const ROUND: Duration = Duration::from_millis(600);
const TUNING_ROUND: Duration = Duration::from_millis(150);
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
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let mut crowds = Vec::from_iter(
        arguments.iter().filter_map(|it| it.parse::<usize>().ok().filter(|&n| n > 0)),
    );
    let (wanted, alone) =
        (disks.iter().filter(|disk| has(disk.0)).count(), CONTENDERS.into_iter().position(has));
    if crowds.len() + wanted + usize::from(alone.is_some()) != arguments.len() {
        eprintln!(
            "expected memory, 1ms or files; numbers of clients; and at most one of {CONTENDERS:?}"
        );
        return ExitCode::from(2);
    }
    if crowds.is_empty() {
        crowds = vec![1, 64, 4096];
    }

    if alone.is_none() {
        println!(
            "| Disk | Clients | syncrep | openraft | raft-rs | Limit | Ours over the better rival |"
        );
        println!("| --- | ---: | ---: | ---: | ---: | ---: | ---: |");
    }
    for (disk, contenders) in disks.into_iter().filter(|disk| wanted == 0 || has(disk.0)) {
        for &clients in &crowds {
            match alone {
                Some(index) => {
                    let trial = Trial { clients, time: 5 * ROUND, tuning: Tuning::ALL[0] };
                    println!("{disk}, {clients}: {}", contenders[index](trial));
                }
                None => println!("| {disk} | {clients} | {} |", race(contenders, clients)),
            }
        }
    }
    if alone.is_none() {
        println!("\nEach cell has thousands of commits a second, and the p50 and p99 in µs.");
    }
    ExitCode::SUCCESS
}

/// The contenders take turns, and each rival has the tuning that did best in a few short rounds.
fn race(contenders: [Contender; 4], clients: usize) -> String {
    let best_tuning = |index: usize| {
        let rate = |tuning| contenders[index](Trial { clients, time: TUNING_ROUND, tuning }).rate;
        let rates = Tuning::ALL.map(|tuning| (median([(); 3].map(|()| rate(tuning))), tuning));
        rates.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap().1
    };
    let tunings = [Tuning::ALL[0], best_tuning(1), best_tuning(2), Tuning::ALL[0]];
    let rounds: [[Figures; 4]; ROUNDS] = std::array::from_fn(|round| {
        let mut figures = [Figures::default(); 4];
        for index in (0..4).map(|turn| (turn + round) % 4) {
            figures[index] =
                contenders[index](Trial { clients, time: ROUND, tuning: tunings[index] });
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
    format!("{ours} | {open_raft} | {raft_rs} | {:.2} | {ratio:.2}", limit.rate / 1000.0)
}

fn median<const N: usize>(mut values: [f64; N]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[N / 2]
}
