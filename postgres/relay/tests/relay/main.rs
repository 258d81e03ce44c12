//! The relay's binary, between real PostgreSQL servers and between scripted ones.

mod script;

mod access;
mod decoding;
mod differential;
mod failover;
mod hazards;
mod libpq;
mod operating;
mod postgres;
mod runbook;
mod storage;
mod timelines;
mod votes;

use std::io::{Read, Write};

use syncrep_lab::{Lab, Server};

const NEEDS_OPERATOR: Option<i32> = Some(78);

fn lab() -> Lab {
    Lab::with_relay(env!("CARGO_BIN_EXE_syncrep-relay").into()).unwrap()
}

/// A relay that needs no standby to connect to it.
fn bare_relay(lab: &Lab, upstream: &str) -> std::process::Command {
    let mut command = lab.relay_command();
    command.args(["run", "--upstream", upstream, "--wal-dir", "wal"]);
    command.args(["--policy", "a", "--listen", "127.0.0.1:0", "--trust"]);
    command
}

#[track_caller]
fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    syncrep_lab::until(what, || is_so().then_some(())).unwrap();
}

fn status(lab: &Lab, relay: &Server) -> serde_json::Value {
    serde_json::from_str(&lab.status(relay, &["--json"]).unwrap()).unwrap()
}

#[track_caller]
fn until_status_says(lab: &Lab, relay: &Server, text: &str) {
    until(text, || lab.status(relay, &[]).is_ok_and(|status| status.contains(text)));
}

#[track_caller]
fn until_logged(server: &Server, text: &str) {
    until(text, || server.process.log().contains(text));
}

/// The whole answer, or nothing if the port is closed.
fn http_get(address: &str, path: &str) -> String {
    let mut page = String::new();
    if let Ok(mut socket) = std::net::TcpStream::connect(address) {
        socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: x\r\n\r\n").as_bytes()).unwrap();
        socket.read_to_string(&mut page).unwrap();
    }
    page
}

fn write_password(lab: &Lab, password: &str) {
    use std::os::unix::fs::PermissionsExt;
    std::fs::write(lab.path("password"), password).unwrap();
    std::fs::set_permissions(lab.path("password"), PermissionsExt::from_mode(0o600)).unwrap();
}
