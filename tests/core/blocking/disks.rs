use std::net::TcpStream;
use std::time::Duration;

use syncrep::blocking::{Config, Error, WalReceiver, WalServer};
use syncrep::{Level, Lsn, SyncRep};

use super::rig::*;
use support::policy;

#[test]
fn those_who_append_during_a_sync_share_the_next_and_nothing_is_sent_before_it() {
    let primary = Primary::new("a", no_timeout());
    let _a = primary.voter("a");
    primary.wal.set_fault(Some((Call::Sync, Fault::Hangs)));
    let first = primary.commit_meanwhile();
    primary.wal.until_called(Call::Sync, 1);
    let others = [(); 7].map(|()| primary.commit_meanwhile());
    drop(primary.wal.0.until(|disk| disk.bytes.len() == 6 + 8 * 7));
    assert_eq!(primary.server.rep().wal_end().get(), 6);

    primary.wal.set_fault(None);
    others.into_iter().chain([first]).for_each(|commit| _ = commit.join().unwrap().unwrap());
    let calls = primary.wal.0.change(|disk| disk.calls.clone());
    assert_eq!(calls.iter().filter(|&&call| call == Call::Sync).count(), 1);
}

#[test]
fn a_wal_that_fails_or_panics_is_never_written_again_and_ends_every_wait() {
    for call in [Call::Append, Call::Sync] {
        for fault in [Fault::Fails, Fault::Panics] {
            let primary = Primary::new("absent", no_timeout());
            let waiting = primary.commit_meanwhile();
            primary.until(|status| status.waits(Level::Flush).waiting() == 1);
            primary.wal.set_fault(Some((call, fault)));
            assert!(!matches!(primary.commit_meanwhile().join(), Ok(Ok(_))));
            assert!(waiting.join().unwrap().is_err());

            primary.wal.set_fault(None);
            assert!(matches!(primary.server.append(b"more"), Err(Error::Closed)));
            assert_eq!(primary.wal.0.change(|disk| disk.calls.len()), 0);
        }
    }
}

#[test]
fn a_standby_whose_sync_failed_never_reports_those_bytes() {
    let (primary, wal) = (Primary::new("a", no_timeout()), MemoryWal::default());
    let mut a = WalReceiver::new("a", wal.clone(), no_timeout());
    let mut follow = || a.follow(TcpStream::connect(primary.address).unwrap());
    std::thread::scope(|scope| {
        let following = scope.spawn(&mut follow);
        primary.commit(b"one ");
        wal.set_fault(Some((Call::Sync, Fault::Fails)));
        primary.server.append(b"two ").unwrap();
        assert!(matches!(following.join().unwrap(), Err(Error::Wal(_))));
    });
    wal.set_fault(None);
    assert!(matches!(follow(), Err(Error::Closed)));
    assert_eq!(primary.server.rep().watermark(Level::Flush).get(), 10);
}

#[test]
fn a_read_that_hangs_keeps_no_slot() {
    let primary = Primary::new("a", Config::default().timeout(Duration::from_millis(200)));
    primary.wal.set_fault(Some((Call::Read, Fault::Hangs)));
    let a = Follower::new("a", MemoryWal::default(), primary.address, no_timeout());
    assert!(a.outcome().is_err());
    assert_eq!(primary.server.rep().status().standbys().len(), 0);
    primary.wal.set_fault(None);
}

#[test]
fn a_sync_that_hangs_holds_up_neither_a_shutdown_nor_those_behind_it() {
    let primary = Primary::new("a", no_timeout());
    primary.wal.set_fault(Some((Call::Sync, Fault::Hangs)));
    let stuck = primary.commit_meanwhile();
    primary.wal.until_called(Call::Sync, 1);
    let behind = primary.commit_meanwhile();
    primary.wal.until_called(Call::Append, 2);
    primary.server.shut_down(Duration::MAX);
    assert!(behind.join().unwrap().is_err());
    primary.wal.set_fault(None);
    assert!(stuck.join().unwrap().is_err());
}

#[test]
fn the_coordinator_and_the_wal_must_agree_on_the_end() {
    let rep = SyncRep::new(policy("a"), Lsn::ZERO, 1).unwrap();
    let new = || WalServer::new(&rep, MemoryWal::with(b"start "), no_timeout());
    assert!(matches!(new(), Err(Error::WrongEnd { .. })));
    rep.advance_wal_end(Lsn::new(6));
    let server = new().unwrap();
    rep.advance_wal_end(Lsn::new(100));
    assert!(matches!(server.append(b"one"), Err(Error::WrongEnd { .. })));
}

#[test]
fn a_shutdown_gives_the_standbys_a_record_whose_sync_was_under_way() {
    let primary = Primary::new("a", no_timeout());
    let a = primary.voter("a");
    primary.wal.set_fault(Some((Call::Sync, Fault::Hangs)));
    let commit = primary.commit_meanwhile();
    primary.wal.until_called(Call::Sync, 1);
    std::thread::scope(|scope| {
        scope.spawn(|| primary.server.shut_down(Duration::MAX));
        // The server has time to go wrong. A right one passes however long this takes.
        std::thread::sleep(Duration::from_millis(100));
        primary.wal.set_fault(None);
    });
    assert_eq!(a.wal.synced(), primary.wal.synced());
    assert!(commit.join().unwrap().is_ok() && a.outcome().is_ok());
}

#[test]
fn a_failed_wal_is_not_taken_for_a_shutdown() {
    let primary = Primary::new("a", no_timeout());
    let a = primary.voter("a");
    primary.wal.set_fault(Some((Call::Sync, Fault::Fails)));
    primary.server.append(b"lost").unwrap_err();
    assert!(a.outcome().unwrap_err().contains("its WAL failed"));
}

#[test]
fn a_standby_reports_a_write_before_its_sync_and_a_replay_that_comes_late() {
    let primary = Primary::new("a", no_timeout());
    let (a, rep) = (primary.voter("a"), primary.server.rep());
    a.wal.0.change(|disk| disk.replay_paused_at = Some(rep.wal_end()));
    a.wal.set_fault(Some((Call::Sync, Fault::Hangs)));
    let end = primary.server.append(b"late").unwrap();
    rep.wait(end, Level::Write).block().unwrap();
    a.wal.set_fault(None);
    rep.wait(end, Level::Flush).block().unwrap();
    a.wal.0.change(|disk| disk.replay_paused_at = None);
    rep.wait(end, Level::Apply).block().unwrap();
}
