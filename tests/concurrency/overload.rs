//! However busy other threads keep the coordinator, a commit is woken and memory stays flat.
//!
//! These count waits and bytes. benches/overload.rs has the times.

use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use support::counting::live_bytes;
use support::overload::{Load, Overload};

const COMMITS: u64 = 50;
/// A commit is late if the busy threads start this many waits between its reply and its wake-up.
/// That is far more than they fit into their time slices, and a busy machine slows them too.
const LATE: u64 = if cfg!(debug_assertions) { 1_000_000 } else { 20_000_000 };
const MIB: isize = 1 << 20;

#[test]
fn commits_are_woken_while_the_load_lasts_and_memory_follows_what_is_pending() {
    support::run_alone!();
    for (load, threads) in [
        (Load::Abandon(0), 2),
        (Load::Abandon(0), 8),
        (Load::Abandon(1000), 8),
        (Load::Pipeline(10_000), 8),
    ] {
        let (Load::Abandon(depth) | Load::Pipeline(depth)) = load;
        let allowed = 8 * MIB + 256 * (depth * threads) as isize;
        let (before, peak, overload) = (live_bytes(), AtomicIsize::new(0), Overload::new());
        // The load does not end until the commits are through, unless it runs out of memory.
        let wake_ups = overload.run(load, threads, |busy_waits, commits| {
            let used = live_bytes() - before;
            peak.fetch_max(used, Relaxed).max(used) > allowed
                || (commits >= COMMITS && busy_waits >= 2_000_000)
        });
        let overtaken_by = wake_ups.into_iter().map(|wake_up| wake_up.busy_waits).max().unwrap();
        assert!(
            overtaken_by < LATE,
            "{load:?} on {threads} threads: woken {overtaken_by} waits late"
        );
        let (peak, left) = (peak.into_inner(), live_bytes() - before);
        assert!(peak <= allowed, "{load:?} on {threads} threads took {peak} bytes");
        assert!(left < 4 * MIB, "{load:?} on {threads} threads left {left} bytes");
    }
}
