//! `pg_syncrep` in a real PostgreSQL, with real standbys and with scripted ones.

mod rig;
mod witnesses;

mod commits;
mod decoding;
mod failover;
mod installing;
mod manual;
mod operating;
mod recording;
mod recovery;
mod reloads;
mod replies;
mod scenarios;
mod settings;
mod shutdown;
mod sql;
mod subscriptions;

#[track_caller]
fn until(what: &str, mut is_so: impl FnMut() -> bool) {
    syncrep_lab::until(what, || is_so().then_some(())).unwrap();
}
