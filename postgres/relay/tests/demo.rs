//! A throw-away cluster behind a relay, in which a zone goes down and comes back.

use anyhow::{Result, ensure};
use syncrep_lab::{Lab, Signal, conninfo, free_port, program_under_test};

fn main() -> Result<()> {
    const POLICY: &str = "ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))";
    let lab =
        Lab::with_relay(program_under_test(env!("CARGO_BIN_EXE_syncrep-relay")))?.private()?;
    println!("Starting a primary, a relay, and two standbys in each of zones a and b.");
    let primary = lab.primary("primary", 16)?;
    lab.sql(&primary, "CREATE TABLE orders (id int)")?;
    let relay = lab.relay(&conninfo(primary.port, "relay"), free_port()?, &["--policy", POLICY])?;
    let start = |name| lab.copy(&primary, name).and_then(|()| lab.follow(name, relay.port, &[]));
    let (_zone_a, mut zone_b) = ([start("a1")?, start("a2")?], [start("b1")?, start("b2")?]);
    lab.set_synchronous(&primary, "relay")?;
    let show =
        |title: &str| lab.status(&relay, &[]).map(|status| println!("\n== {title}\n{status}"));

    lab.sql(&primary, "INSERT INTO orders VALUES (1)")?;
    show("Order 1 is committed, with a copy in each zone")?;

    zone_b.iter_mut().try_for_each(|standby| standby.process.stop(Signal::QUIT).map(drop))?;
    let mut order = lab.spawn("order", &mut lab.psql(&primary, "INSERT INTO orders VALUES (2)"))?;
    lab.until_true(
        &primary,
        "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'",
    )?;
    std::thread::sleep(std::time::Duration::from_secs(1));
    ensure!(order.child.try_wait()?.is_none(), "the commit did not wait");
    show("Zone b is down: order 2 waits, though zone a has it twice")?;

    let b2 = lab.follow(&zone_b[1].name, relay.port, &[])?;
    ensure!(order.exit()?.success(), "the commit failed: {}", order.log());
    lab.until_true(&b2, "SELECT count(*) = 2 FROM orders")?;
    show("b2 is back: order 2 is committed, and b2 has both orders")
}
