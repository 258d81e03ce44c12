#![cfg(loom)]

use loom::sync::mpsc;
use syncrep::{Level, Lsn, Positions, Standby, SyncRep};

#[test]
fn a_commit_is_confirmed() {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(1), 10_000);
    model.check(|| {
        let rep = SyncRep::new("a".parse().unwrap(), Lsn::ZERO, 1).unwrap();
        let mut standby = rep.register(Standby::new("a")).unwrap();
        let (network, received) = mpsc::channel();
        let connection = loom::thread::spawn(move || {
            let flushed = received.recv().unwrap();
            standby.reply(Positions::all(flushed)).expect("the standby has only what we sent");
        });

        let commit = Lsn::new(100);
        network.send(commit).unwrap(); // The bug: this belongs after the next line.
        rep.advance_wal_end(commit);
        rep.wait(commit, Level::Flush).block().unwrap();
        connection.join().unwrap();
    });
}
