//! What is raced against what.

use std::sync::Arc;

use crate::contenders::{BareUnpark, Heap, MutexCondvar, Ours, Pg, Shape, Watch};
use crate::measure::Entry;
use crate::work::Arrival::{self, InOrder, Shuffled, WithNewWal};
use crate::work::Pace::{self, InStep, Leapfrog};
use crate::work::{self, commits, confirmed, decide, on_tokio, two_repliers, waiters, wake};

pub struct Case {
    pub key: &'static str,
    /// `--json` gives the time of the fastest of these, over ours. It leaves out a case that has none.
    pub rivals: &'static [&'static str],
    pub rounds: usize,
    /// Ours comes first.
    pub entries: fn() -> Vec<Entry>,
}

impl Case {
    const fn new(key: &'static str, rounds: usize, entries: fn() -> Vec<Entry>) -> Self {
        Self { key, rivals: &[], rounds, entries }
    }

    const fn against(self, rivals: &'static [&'static str]) -> Self {
        Self { rivals, ..self }
    }
}

pub const SIZES: [usize; 5] = [100, 1000, 10_000, 100_000, 1_000_000];

pub const CASES: &[Case] = &[
    Case::new("whole_commit", 101, || {
        vec![work::whole_commit::<Ours>(), work::whole_commit::<Pg>(), work::whole_commit::<Heap>()]
    })
    .against(&["pg", "heap"]),
    Case::new("decide_3", 101, || deciders(Shape::TWO_OF_THREE, Leapfrog)).against(&["pg"]),
    Case::new("decide_3_of_256_slots", 41, || {
        deciders(Shape { slots: 256, ..Shape::TWO_OF_THREE }, Leapfrog)
    })
    .against(&["pg"]),
    Case::new("decide_64", 41, || deciders(Shape::MAJORITY_OF_64, InStep)).against(&["pg"]),
    Case::new("decide_64_out_of_step", 41, || deciders(Shape::MAJORITY_OF_64, Leapfrog))
        .against(&["pg"]),
    Case::new("steady_3", 101, || deciders(Shape::TWO_OF_THREE, InStep)).against(&["one mutex"]),
    Case::new("steady_5", 101, || deciders(Shape::THREE_OF_FIVE, InStep)).against(&["one mutex"]),
    Case::new("two_repliers", 41, || {
        let one_mutex = two_repliers::<MutexCondvar>().named("one mutex");
        vec![two_repliers::<Ours>(), two_repliers::<Pg>(), one_mutex]
    })
    .against(&["pg"]),
    Case::new("confirmed", 101, || {
        vec![confirmed::<Ours>(), confirmed::<Pg>(), confirmed::<BareUnpark>()]
    })
    .against(&["pg"]),
    Case::new("wake_parked", 61, || {
        vec![wake::<Ours>(0), wake::<BareUnpark>(0), wake::<Pg>(0), wake::<MutexCondvar>(0)]
    })
    .against(&["floor"]),
    Case::new("wake_among_others", 21, || {
        vec![wake::<Ours>(63), wake::<MutexCondvar>(63), wake::<Pg>(63)]
    })
    .against(&["mutex and condvar"]),
    Case::new("async_10k", 41, || ten_thousand_waiters(InOrder)).against(&["heap"]),
    Case::new("async_10k_shuffled", 41, || ten_thousand_waiters(Shuffled)).against(&["pg"]),
    Case::new("commits_64", 31, || {
        vec![commits::<Ours>(), commits::<Pg>(), commits::<MutexCondvar>()]
    })
    .against(&["pg"]),
    Case::new("async_10k_with_new_wal", 41, || ten_thousand_waiters(WithNewWal)),
    Case::new("async_10k_watch", 5, || {
        vec![waiters::<Ours>(10_000, InOrder, 100_000), waiters::<Watch>(10_000, InOrder, 1)]
    }),
    Case::new("async_10k_on_tokio", 21, || {
        let runtime = Arc::new(tokio::runtime::Runtime::new().unwrap());
        vec![
            on_tokio::<Ours>(runtime.clone()),
            on_tokio::<Heap>(runtime.clone()),
            on_tokio::<Pg>(runtime),
        ]
    }),
    Case::new("policies", 41, || {
        let entry = |name, policy, standbys, behind| {
            let cluster = Ours::with_policy(policy, Shape { standbys, ..Shape::ONE });
            work::decide_with(cluster, Leapfrog, behind).named(name)
        };
        vec![
            entry("ANY 2 of 3", "ANY 2 (0, 1, 2)", 3, 1),
            entry("FIRST 2 of 3", "FIRST 2 (0, 1, 2)", 3, 2),
            entry("two zones of 2", "ALL (ANY 1 (0, 2), ANY 1 (1, 3))", 4, 1),
        ]
    }),
    Case::new("waiters", 11, || {
        SIZES.map(|n| waiters::<Ours>(n, InOrder, 500_000).named(format!("{n} waiting"))).into()
    }),
];

fn deciders(shape: Shape, pace: Pace) -> Vec<Entry> {
    vec![
        decide::<Ours>(shape, pace),
        decide::<Pg>(shape, pace),
        decide::<MutexCondvar>(shape, pace).named("one mutex"),
        #[cfg(feature = "raft")]
        decide::<crate::contenders::Raft>(shape, pace),
    ]
}

fn ten_thousand_waiters(arrival: Arrival) -> Vec<Entry> {
    let (n, total) = (10_000, 100_000);
    vec![
        waiters::<Ours>(n, arrival, total),
        waiters::<Heap>(n, arrival, total),
        // Out of order, one wave is all that its list has time for.
        waiters::<Pg>(n, arrival, if arrival == Shuffled { n } else { total }),
    ]
}
