//! Child processes, and waiting for them.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};

/// Polls until `check` gives a value. The limit only turns a hang into an error.
pub fn until<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut pause = Duration::from_micros(500);
    while Instant::now() < deadline {
        if let Some(value) = check() {
            return Ok(value);
        }
        std::thread::sleep(pause);
        pause = Duration::from_millis(20).min(2 * pause);
    }
    bail!("gave up waiting until {what}")
}

/// Runs a command to its end, and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// A child that is stopped when this is dropped.
#[derive(Debug)]
pub struct Process {
    pub child: Child,
    pub(crate) log: PathBuf,
    pub(crate) last_signal: Signal,
}

impl Process {
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it has been waited for, its id may be another's.
        if self.child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.exit()
    }

    pub fn exit(&mut self) -> Result<ExitStatus> {
        until("the process exits", || self.child.try_wait().ok()?)
    }

    /// Its peak resident memory, where Linux tells.
    pub fn peak_kilobytes(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).ok()?;
        status.split("VmHWM:").nth(1)?.split_whitespace().next()?.parse().ok()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.stop(self.last_signal).is_err() {
            let _ = self.child.kill();
        }
        if std::thread::panicking() {
            eprintln!("---- {}\n{}", self.log.display(), self.log());
        }
    }
}
