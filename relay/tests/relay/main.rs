//! The relay's binary, between real PostgreSQL servers and between scripted ones.

#[allow(dead_code)]
#[path = "../../src/lab/cluster.rs"]
mod cluster;
mod script;

mod access;
mod decoding;
mod failover;
mod hazards;
mod postgres;
mod storage;

use cluster::{Lab, Server};

fn lab() -> Lab {
    Lab::new(env!("CARGO_BIN_EXE_syncrep-relay").into()).unwrap()
}

#[track_caller]
fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    cluster::until(what, || is_so().then_some(())).unwrap();
}

fn status(lab: &Lab, relay: &Server) -> serde_json::Value {
    serde_json::from_str(&lab.status(relay, &["--json"]).unwrap()).unwrap()
}

#[track_caller]
fn until_status_says(lab: &Lab, relay: &Server, text: &str) {
    until(text, || lab.status(relay, &[]).is_ok_and(|status| status.contains(text)));
}
