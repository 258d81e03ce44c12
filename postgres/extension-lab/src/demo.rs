//! A commit is cancelled, with and without the module. Then a cluster loses a zone, and gets it back.

use std::time::Duration;

use anyhow::{Result, ensure};
use pg_syncrep_lab::{configuration, local_sql, primary};
use syncrep_lab::{Lab, Signal, conninfo, free_port, output};

const POLICY: &str = "ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))";

pub fn run(lab: &Lab) -> Result<()> {
    println!("== A commit waits for a standby that is down, and is cancelled");
    cancel(lab, "stock", "Stock PostgreSQL", "synchronous_standby_names = 'a'")?;
    cancel(lab, "guarded", "With pg_syncrep", &configuration("a"))?;
    lose_a_zone(lab)
}

fn cancel(lab: &Lab, name: &str, title: &str, lines: &str) -> Result<()> {
    let primary = primary(lab, name, 16, lines)?;
    local_sql(lab, &primary, "CREATE TABLE orders (id int)")?;
    lab.copy(&primary, &format!("{name}-standby"))?;
    let follow = || {
        let upstream = format!("primary_conninfo={}", conninfo(primary.port, "a"));
        lab.start(&format!("{name}-standby"), free_port()?, &[&upstream])
    };
    let mut standby = follow()?;
    lab.until_true(&primary, "SELECT count(*) = 0 FROM orders")?;
    standby.process.stop(Signal::QUIT)?;

    let mut order = lab.spawn("order", &mut lab.psql(&primary, "INSERT INTO orders VALUES (1)"))?;
    let cancel = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'";
    lab.until_true(&primary, cancel)?;
    std::thread::sleep(Duration::from_secs(1));
    let is_waiting = order.child.try_wait()?.is_none();
    let client = if is_waiting { "still waits" } else { "is told of success" };
    let rows = lab.sql(&primary, "SELECT count(*) FROM orders")?;
    println!("{title}: the client {client}. Rows that others see: {rows}. Copies on a standby: 0.");
    if is_waiting {
        let _standby = follow()?;
        ensure!(order.exit()?.success(), "the commit failed: {}", order.log());
        println!("The standby is back, and only now does the commit succeed.");
    }
    Ok(())
}

fn lose_a_zone(lab: &Lab) -> Result<()> {
    println!("\n== Starting a primary, and two standbys in each of zones a and b, with:\n");
    print!("{}", configuration(POLICY));
    // Otherwise one base backup's checkpoint can remove WAL that the standby before it has yet to ask for.
    let primary = primary(lab, "primary", 16, &(configuration(POLICY) + "wal_keep_size = 1GB"))?;
    local_sql(lab, &primary, "CREATE TABLE orders (id int)")?;
    let start = |name| lab.copy(&primary, name).and_then(|()| lab.follow(name, primary.port, &[]));
    let (_zone_a, mut zone_b) = ([start("a1")?, start("a2")?], [start("b1")?, start("b2")?]);
    let until_voting = |count: u32| {
        let voters = "SELECT count(*) FROM syncrep.standbys WHERE sync_state = 'quorum'";
        lab.until_true(&primary, &format!("SELECT ({voters}) = {count}"))
    };
    let show = |title: &str| -> Result<()> {
        let standbys =
            "SELECT application_name, state, flush_lsn, sync_state FROM syncrep.standbys";
        let mut psql = lab.psql(&primary, standbys);
        psql.args(["-c", "SELECT * FROM syncrep.levels WHERE level = 'flush'"]);
        psql.args(["-Pformat=aligned", "-Ptuples_only=off", "-Pfooter=off"]);
        println!("\n== {title}\n {}", output(&mut psql)?);
        Ok(())
    };

    until_voting(4)?;
    lab.sql(&primary, "INSERT INTO orders VALUES (1)")?;
    show("Order 1 is committed, with a copy in each zone")?;

    zone_b.iter_mut().try_for_each(|standby| standby.process.stop(Signal::QUIT).map(drop))?;
    until_voting(2)?;
    let mut order = lab.spawn("order", &mut lab.psql(&primary, "INSERT INTO orders VALUES (2)"))?;
    lab.until_true(&primary, "SELECT sum(waiting) = 1 FROM syncrep.levels")?;
    let has_it = "SELECT bool_and(flush_lsn >= pg_current_wal_flush_lsn()) FROM syncrep.standbys";
    lab.until_true(&primary, has_it)?;
    ensure!(order.child.try_wait()?.is_none(), "the commit did not wait");
    show("Zone b is down: order 2 waits, though zone a has it twice")?;

    let b2 = lab.follow(&zone_b[1].name, primary.port, &[])?;
    ensure!(order.exit()?.success(), "the commit failed: {}", order.log());
    lab.until_true(&b2, "SELECT count(*) = 2 FROM orders")?;
    show("b2 is back: order 2 is committed, and b2 has both orders")
}
