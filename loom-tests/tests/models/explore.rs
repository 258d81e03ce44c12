//! Runs a model, and reports how far it was explored.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Clone, Copy, Debug)]
pub enum Bound {
    Exhaustive,
    /// `SYNCREP_LOOM_DEEPER=n` allows `n` more.
    Preemptions(usize),
}

impl Bound {
    fn preemptions(self) -> Option<usize> {
        let deeper = std::env::var("SYNCREP_LOOM_DEEPER")
            .map_or(0, |n| n.parse().expect("SYNCREP_LOOM_DEEPER should be a number"));
        match self {
            Self::Exhaustive => None,
            Self::Preemptions(n) => Some(n + deeper),
        }
    }
}

pub fn explore(case: &str, bound: Bound, model: impl Fn() + Send + Sync + 'static) {
    let executions = count_executions(bound, None, model);
    assert!(executions > 1, "nothing in this model races");
    let thread = std::thread::current();
    let bound = bound.preemptions().map_or("none".into(), |n| n.to_string());
    println!("explored\t{}\t{case}\t{bound}\t{executions}", thread.name().unwrap_or_default());
}

/// With a `limit`, it stops after about that many executions, unless `SYNCREP_LOOM_DEEPER` is set.
pub fn count_executions(
    bound: Bound,
    limit: Option<usize>,
    model: impl Fn() + Send + Sync + 'static,
) -> u64 {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 10_000;
    // Loom takes these from the environment, and would then pass a model that it had cut short.
    (builder.max_duration, builder.max_permutations) = (None, None);
    if std::env::var_os("SYNCREP_LOOM_DEEPER").is_none() {
        (builder.max_permutations, builder.checkpoint_interval) = (limit, 1000);
    }
    builder.preemption_bound = bound.preemptions();
    let executions = Arc::new(AtomicU64::new(0));
    let counted = Arc::clone(&executions);
    builder.check(move || {
        counted.fetch_add(1, Ordering::Relaxed);
        model();
    });
    executions.load(Ordering::Relaxed)
}
