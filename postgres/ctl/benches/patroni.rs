//! Times a failover under the hook, and under Patroni's own quorum mode, in turns.

use std::time::{Duration, Instant};

use anyhow::Result;
use pg_syncrep_lab::Patroni;
use serde_json::json;
use syncrep_lab::until;

const ZONES: &str = "ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))";
const ALL: [&str; 4] = ["a1", "a2", "b1", "b2"];
const TURNS: usize = 3;

fn main() -> Result<()> {
    println!("From the expiry of the leader key to a primary, the slowest of {TURNS}:");
    println!("| Lost | With the hook | In Patroni's quorum mode |\n| --- | ---: | ---: |");
    for (label, before, together) in [
        ("The primary", &[][..], &["a1"][..]),
        ("Its zone", &[], &["a2", "a1"]),
        ("A standby, and later the primary", &["b2"], &["a1"]),
    ] {
        let mut slowest = [Duration::ZERO; 2];
        for has_hook in [true, false].into_iter().cycle().take(2 * TURNS) {
            let slowest = &mut slowest[usize::from(!has_hook)];
            *slowest = fail_over(has_hook, before, together)?.max(*slowest);
        }
        println!("| {label} | {:.1?} | {:.1?} |", slowest[0], slowest[1]);
    }
    Ok(())
}

fn fail_over(has_hook: bool, before: &[&str], together: &[&str]) -> Result<Duration> {
    let mut patroni = Patroni::new(env!("CARGO_BIN_EXE_syncrepctl").as_ref())?;
    let (shared, own) = match has_hook {
        true => (patroni.with_module(ZONES)?, json!({})),
        false => (
            json!({ "synchronous_mode": "quorum", "synchronous_node_count": 2 }),
            json!({ "postgresql": { "pre_promote": null } }),
        ),
    };
    ALL.iter().try_for_each(|name| patroni.configure(name, &shared, &own))?;
    patroni.start_all(&ALL)?;
    before.iter().for_each(|name| patroni.kill(name));
    patroni.expire(before)?;
    if !has_hook {
        let voters = 3 - before.len();
        patroni.until_true("a1", &format!("SELECT current_setting('synchronous_standby_names') ~ '^ANY 2 ([^,]+,){{{}}}[^,]+$'", voters - 1))?;
        // Its record in etcd follows within a few rounds.
        std::thread::sleep(Duration::from_secs(3));
    }
    patroni.sql("a1", "CREATE TABLE t AS SELECT generate_series(1, 1000)")?;

    together.iter().for_each(|name| patroni.kill(name));
    let start = Instant::now();
    patroni.expire(together)?;
    until("a member is promoted", || patroni.primary())?;
    Ok(start.elapsed())
}
