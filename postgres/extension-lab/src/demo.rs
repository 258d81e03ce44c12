//! A cluster loses a zone, and gets it back.

use anyhow::{Result, ensure};
use pg_syncrep_lab::{configuration, local_sql, primary};
use syncrep_lab::{Lab, Signal, output};

const POLICY: &str = "ALL (ANY 1 (a1, a2), ANY 1 (b1, b2))";

pub fn run(lab: &Lab) -> Result<()> {
    println!("Starting a primary, and two standbys in each of zones a and b, with:\n");
    print!("{}", configuration(POLICY));
    let primary = primary(lab, "primary", 16, &configuration(POLICY))?;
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
