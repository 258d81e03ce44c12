//! `syncrep-relay` in a lab.

use std::process::Command;

use anyhow::{Context, Result};

use crate::{Lab, Server, conninfo, output, until};

impl Lab {
    pub fn relay_command(&self) -> Command {
        self.command(self.relay.as_deref().unwrap_or("syncrep-relay".as_ref()))
    }

    /// A relay on `port` with its WAL in `wal`, that calls itself `relay` upstream.
    pub fn relay(&self, upstream: &str, port: u16, options: &[&str]) -> Result<Server> {
        let (listen, mut command) = (format!("127.0.0.1:{port}"), self.relay_command());
        command
            .args(["run", "--upstream", upstream, "--listen", &listen, "--wal-dir", "wal"])
            .args(options);
        if let Some(password) = self.password() {
            command.env("SYNCREP_RELAY_PASSWORD", password);
        } else if !options.contains(&"--password-file") {
            command.arg("--trust");
        }
        let mut process = self.spawn("relay", &mut command)?;
        until("the relay starts", || {
            let has_exited = process.child.try_wait().ok()?.is_some();
            (has_exited || process.log().contains("listening on")).then_some(())
        })
        .with_context(|| process.log())?;
        Ok(Server { name: "relay".into(), port, process })
    }

    pub fn status(&self, relay: &Server, options: &[&str]) -> Result<String> {
        output(
            self.relay_command()
                .args(["status", "--relay", &conninfo(relay.port, "lab")])
                .args(options),
        )
    }
}
