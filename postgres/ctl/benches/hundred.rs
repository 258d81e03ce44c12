//! Times `candidate` on a hundred real standbys: with all of them answering, and with ten hanging.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use syncrep_lab::{Lab, Signal, conninfo};

const TIMEOUT_SECONDS: &str = "5";

fn main() -> Result<()> {
    let lab = Lab::new()?;
    let mut primary = lab.primary("primary", 1)?;
    let names = Vec::from_iter((0..100).map(|number| format!("s{number}")));
    names.iter().try_for_each(|name| lab.copy(&primary, name))?;
    primary.process.stop(Signal::QUIT)?;
    let settings = ["shared_buffers=1MB", "wal_retrieve_retry_interval=5s"];
    let standbys = names.iter().map(|name| lab.follow(name, primary.port, &settings));
    let mut standbys = standbys.collect::<Result<Vec<_>>>()?;

    let mut command = Command::new(env!("CARGO_BIN_EXE_syncrepctl"));
    command.env_clear().args(["candidate", "--timeout", TIMEOUT_SECONDS]);
    command.args(["--policy", &format!("ANY 11 ({})", names.join(", "))]);
    command.args(standbys.iter().map(|it| format!("{}={}", it.name, conninfo(it.port, "ctl"))));

    println!("With --timeout {TIMEOUT_SECONDS}, the slowest of five runs:");
    for hanging in [0, 10] {
        // The kernel still accepts connections for a server that is stopped.
        standbys[..hanging].iter_mut().try_for_each(|it| it.process.signal(Signal::STOP))?;
        let runs = [(); 5].map(|()| (Instant::now(), command.output(), Instant::now()));
        standbys[..hanging].iter_mut().try_for_each(|it| it.process.signal(Signal::CONT))?;

        let mut slowest = 0.0_f64;
        for (start, output, end) in runs {
            let output = output?;
            let reasons = String::from_utf8_lossy(&output.stderr);
            let answers = reasons.matches("has timeline").count();
            ensure!(output.status.success() && answers == 100 - hanging, "{reasons}");
            slowest = slowest.max((end - start).as_secs_f64());
        }
        println!("{hanging:2} hanging: {slowest:.2} s");
    }
    Ok(())
}
