use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use syncrep::blocking::Config;
use syncrep::{Level, Status};

use super::example::{self, FileWal};
use super::rig::*;
use support::policy;

const BOTH_WAYS: Frozen = Frozen { to_standby: true, to_primary: true };

fn short_timeout() -> Config {
    Config::default().timeout(Duration::from_millis(500))
}

fn connections(status: &Status, name: &str) -> usize {
    status.standbys().iter().filter(|row| row.name() == name).count()
}

#[test]
fn the_next_standby_takes_over_as_soon_as_a_socket_closes() {
    let primary = Primary::new("FIRST 2 (a, b, c)", no_timeout());
    let [a, b, c] = ["a", "b", "c"].map(|name| primary.voter(name));
    primary.commit(b"one ");
    a.close();
    primary.commit(b"two ");
    assert_eq!([b.wal.synced(), c.wal.synced()], [b"start one two "; 2]);
}

#[test]
fn a_standby_that_flaps_holds_one_slot_whether_or_not_its_old_sockets_close() {
    let (primary, wal) = (Primary::new("ALL (c)", no_timeout()), MemoryWal::default());
    let mut links = Vec::new();
    for round in 0..40 {
        let link = Link::to(primary.address);
        let c = Follower::new("c", wal.clone(), link.address, no_timeout());
        primary.commit(b"record ");
        assert_eq!(connections(&primary.server.rep().status(), "c"), 1);
        link.freeze(if round % 8 == 0 { Frozen::default() } else { BOTH_WAYS });
        c.close();
        links.push(link);
    }
    assert_eq!(wal.synced(), primary.wal.synced());
}

#[test]
fn a_standby_whose_last_reply_was_lost_confirms_as_soon_as_it_is_back() {
    let primary = Primary::new("b", no_timeout());
    let link = Link::to(primary.address);
    let b = Follower::new("b", MemoryWal::default(), link.address, no_timeout());
    primary.commit(b"one ");
    link.freeze(Frozen { to_primary: true, ..Frozen::default() });
    let commit = primary.commit_meanwhile();
    drop(b.wal.0.until(|disk| disk.synced == b"start one record ".len()));

    let _b = Follower::new("b", b.close(), primary.address, no_timeout());
    commit.join().unwrap().unwrap();
}

/// In the second case the standby's pings still arrive, and only the full socket gives it away.
#[test]
fn a_standby_that_stops_reading_loses_its_seat_at_the_timeout() {
    for frozen in [BOTH_WAYS, Frozen { to_standby: true, ..Frozen::default() }] {
        let primary = Primary::new("FIRST 1 (a, b)", short_timeout());
        let (link, b, address) = (Link::to(primary.address), MemoryWal::default(), primary.address);
        let a = Follower::new("a", MemoryWal::default(), link.address, no_timeout());
        let own = b.clone();
        thread::spawn(move || example::standby("b", own, address, Config::default()));
        primary.until(|status| has_vote(status, "a"));
        link.freeze(frozen);

        let pinging = a.ping_until_closed();
        let end = primary.commit(&vec![7; 32 << 20]);
        assert_eq!(b.synced().len() as u64, end.get());
        // Its vote goes first, and its connection a moment later.
        let snapshots = primary.server.rep().snapshots();
        assert!(snapshots.iter().all(|(name, it)| name != "a" || !it.is_voting()));
        primary.until(|status| connections(status, "a") == 0);
        drop(link);
        pinging.join().unwrap();
        primary.server.shut_down(Duration::ZERO);
    }
}

#[test]
fn a_standby_gives_up_on_a_primary_that_is_silent() {
    let primary = Primary::new("a", no_timeout());
    let link = Link::to(primary.address);
    link.freeze(BOTH_WAYS);
    let a = Follower::new("a", MemoryWal::default(), link.address, short_timeout());
    assert!(a.outcome().unwrap_err().ends_with("did not respond in time"));
}

#[test]
fn a_stranger_is_told_why_and_takes_no_slot() {
    let primary = Primary::new("*", short_timeout());
    let hello = |version, name_bytes: u16| {
        let name = vec![b'n'; name_bytes.into()];
        let payload = [&[b'S', version][..], &[0; 8], &name_bytes.to_be_bytes(), &name].concat();
        [&(payload.len() as u32).to_be_bytes()[..], &payload].concat()
    };
    for (greeting, why) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "does not speak version 1"),
        (vec![0; 4], "does not speak version 1"),
        (hello(2, 1), "does not speak version 1"),
        (hello(1, 1025), "the limit is 1024"),
        (hello(1, 5)[..9].to_vec(), "did not respond in time"),
        (vec![], "did not respond in time"),
    ] {
        let (mut socket, mut answer) = (TcpStream::connect(primary.address).unwrap(), Vec::new());
        socket.write_all(&greeting).and_then(|()| socket.read_to_end(&mut answer)).unwrap();
        assert!(String::from_utf8_lossy(&answer).contains(why), "{answer:?}");
        assert_eq!(primary.server.rep().status().standbys().len(), 0);
    }
}

#[test]
fn a_standby_of_another_history_is_refused_however_late_it_comes() {
    let of_before = || MemoryWal::with(b"start lost commits ");
    let refusal = |primary: &Primary| {
        Follower::new("b", of_before(), primary.address, no_timeout()).outcome().unwrap_err()
    };
    let restored = Primary::new("b", no_timeout());
    assert!(refusal(&restored).contains("beyond the end of WAL"));
    restored.server.append(b"other and longer commits ").unwrap();
    let restarted = Primary::on(MemoryWal::with(&restored.wal.synced()), "b", no_timeout());
    for primary in [restored, restarted] {
        assert!(refusal(&primary).ends_with("rebuild and readmit it"));
        assert_eq!(primary.server.rep().watermark(Level::Flush).get(), 0);
        primary.voter("b");
    }
}

#[test]
fn a_standby_goes_on_from_the_oldest_wal_that_is_kept_and_no_earlier() {
    let wal = MemoryWal::with(b"start kept ");
    wal.0.change(|disk| disk.start = 6);
    let primary = Primary::on(wal, "b", no_timeout());
    let behind = Follower::new("b", MemoryWal::with(b"start"), primary.address, no_timeout());
    assert!(behind.outcome().unwrap_err().contains("the WAL failed"));
    let b = Follower::new("b", MemoryWal::with(b"start "), primary.address, no_timeout());
    let end = primary.commit(b"new");
    primary.server.rep().wait(end, Level::Apply).block().unwrap();
    assert_eq!(b.wal.synced(), b"start kept new");
}

#[test]
fn a_shutdown_lets_every_standby_finish_but_waits_only_so_long_for_a_frozen_one() {
    let primary = Primary::new("ANY 1 (a, b)", no_timeout());
    let [a, b] = ["a", "b"].map(|name| primary.voter(name));
    let end = primary.server.append(&vec![7; 4 << 20]).unwrap();
    let mut wait = primary.server.rep().wait(end, Level::Flush);
    primary.server.shut_down(Duration::MAX);
    assert!(wait.block().is_ok() && primary.server.append(b"late").is_err());
    assert!(a.wal.synced() == primary.wal.synced() && b.wal.synced() == primary.wal.synced());
    assert_eq!([a.outcome(), b.outcome()], [Ok(()), Ok(())]);

    let primary = Primary::new("a", no_timeout());
    let link = Link::to(primary.address);
    let _a = Follower::new("a", MemoryWal::default(), link.address, no_timeout());
    primary.commit(b"one ");
    link.freeze(BOTH_WAYS);
    let commit = primary.commit_meanwhile();
    primary.until(|status| status.waits(Level::Flush).waiting() == 1);
    primary.server.shut_down(Duration::from_millis(10));
    assert!(commit.join().unwrap().is_err());
    assert_eq!(primary.server.rep().status().standbys().len(), 0);
}

#[test]
fn every_acknowledged_record_is_in_two_files_however_the_connections_are_cut() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    let wal = FileWal::open(directory.path(), "primary").unwrap();
    let (server, address) = example::primary(wal, policy("ANY 2 (a, b, c)"), no_timeout()).unwrap();
    let commit = |client, number| {
        let record = format!("client {client}, commit {number};");
        let end = example::commit(&server, record.as_bytes()).unwrap().get() as usize;
        let has_it = |name| {
            let file = std::fs::read(path(name)).unwrap();
            file.get(..end).is_some_and(|file| file.ends_with(record.as_bytes()))
        };
        assert!(["a", "b", "c"].into_iter().filter(|&name| has_it(name)).count() >= 2);
    };
    thread::scope(|scope| {
        for (seed, name) in (0..).zip(["a", "b", "c"]) {
            let wal = FileWal::open(directory.path(), name).unwrap();
            let mut standby = syncrep::blocking::WalReceiver::new(name, wal, no_timeout());
            let (mut rng, mut feed) =
                (fastrand::Rng::with_seed(seed), server.rep().subscribe(Level::Flush));
            scope.spawn(move || {
                // Each connection is cut after a few commits, wherever it then is.
                let mut is_open = true;
                while is_open {
                    let socket = TcpStream::connect(address).unwrap();
                    let plug = socket.try_clone().unwrap();
                    thread::scope(|scope| {
                        scope.spawn(|| standby.follow(socket));
                        is_open = (0..rng.u8(1..6)).all(|_| feed.block().is_some());
                        let _ = plug.shutdown(std::net::Shutdown::Both);
                    });
                }
            });
        }
        let clients = [1, 2, 3, 4]
            .map(|client| scope.spawn(move || (0..100).for_each(|n| commit(client, n))));
        let outcomes = clients.map(|client| client.join());
        server.shut_down(Duration::ZERO);
        assert!(outcomes.iter().all(Result::is_ok));
    });
}

#[test]
fn a_namesake_that_is_refused_replaces_nobody() {
    let primary = Primary::new("a", no_timeout());
    let _a = primary.voter("a");
    let ahead = Follower::new("a", MemoryWal::with(&[7; 999]), primary.address, no_timeout());
    assert!(ahead.outcome().is_err());
    assert!(has_vote(&primary.server.rep().status(), "a"));
}
