//! Registering, replying, leaving, and what the status says of it.

use support::*;
use syncrep::SyncState::{Async, Potential, Quorum, Sync};
use syncrep::{
    Kind, Level, Lsn, Policy, RegisterError, Standby, State, SyncRep, SyncState, limits,
};

fn roles(rep: &SyncRep) -> Vec<(u32, SyncState)> {
    rep.status().standbys().iter().map(|row| (row.priority(), row.sync_state())).collect()
}

#[test]
fn a_full_array_refuses_and_a_freed_slot_is_reused_under_a_new_id() {
    let rep = SyncRep::new(policy("*"), Lsn::MAX, 2).unwrap();
    let (a, _b) = (connect_at(&rep, "a", 5), connect(&rep, "b"));
    let before = rep.snapshots();
    let error = rep.register(Standby::new("c")).unwrap_err();
    assert!(matches!(error, RegisterError::NoFreeSlot { slots: 2, .. }));
    assert_eq!(error.to_string(), "all 2 WalSnd slots are in use");
    assert_eq!(rep.snapshots(), before);

    let old = a.snapshot();
    drop(a);
    let new = connect(&rep, "c").snapshot();
    assert_eq!((new.slot(), new.positions()), (old.slot(), at(0)));
    assert!(new.connection() > old.connection());
    assert_eq!(policy("a").decide(&before), Some(at(5)), "a snapshot outlives its sender");
}

#[test]
fn names_and_identities_have_a_limit() {
    let rep = coordinator("*");
    let text = |bytes| "n".repeat(bytes);
    let limit = limits::NAME_BYTES;
    assert!(rep.register(Standby::new(text(limit)).identity(text(limit))).is_ok());
    for size in [limit + 1, limit * 10] {
        let name = rep.register(Standby::new(text(size))).unwrap_err();
        let identity = rep.register(Standby::new("a").identity(text(size))).unwrap_err();
        assert!(matches!(name, RegisterError::NameTooLong { bytes, .. } if bytes == size));
        assert!(matches!(identity, RegisterError::IdentityTooLong { bytes, .. } if bytes == size));
        assert!(name.to_string().contains("1024") && identity.to_string().contains("identity"));
    }
    assert_eq!(rep.snapshots().iter().len(), 0);
}

#[test]
fn the_largest_array_fills_and_the_largest_count_decides() {
    let limit = limits::WALSND_SLOTS;
    for slots in [limit + 1, limit * 10, usize::MAX] {
        let error = SyncRep::new(Policy::empty(), Lsn::MAX, slots).unwrap_err();
        assert!(error.to_string().contains("16384"));
    }
    let rep = SyncRep::new(Policy::empty(), Lsn::MAX, limit).unwrap();
    let _senders: Vec<_> =
        (1..=limit as u64).map(|n| connect_at(&rep, &n.to_string(), n)).collect();
    assert!(rep.register(Standby::new("a")).is_err());
    rep.set_policy(policy("ANY 16384 (*)"));
    assert_eq!(flushed(&rep), 1);
    rep.set_policy(policy("ANY 300 (*)"));
    assert_eq!(flushed(&rep), 16_085);
    rep.set_policy(Policy::empty());
}

/// Votes for every pair of a group and a connection would take gigabytes.
#[test]
fn the_largest_array_decides_under_thousands_of_groups_that_all_name_its_connections() {
    let groups = policy(&format!("ALL ({})", ["ANY 1 (a)"; 2000].join(", ")));
    // Work still goes by groups times identities, so those are fewer where they all differ.
    for (connections, identities) in [(limits::WALSND_SLOTS, 1), (1000, 1000)] {
        let rep = SyncRep::new(Policy::empty(), Lsn::MAX, connections).unwrap();
        let connect = |n: usize| {
            let standby = Standby::new("a").identity((n % identities).to_string());
            let mut sender = rep.register(standby).unwrap();
            sender.reply(at(n as u64)).unwrap();
            sender
        };
        let _senders: Vec<_> = (1..=connections).map(connect).collect();
        rep.set_policy(groups.clone());
        assert_eq!(flushed(&rep), connections as u64);
        assert_eq!(roles(&rep), vec![(1, Quorum); connections]);
        let why = rep.explain(Lsn::MAX, Level::Flush).to_string();
        assert!(why.starts_with("needs all 2000 of") && why.ends_with("has 0: …]"));
        rep.set_policy(Policy::empty());
    }
}

#[test]
fn a_reply_beyond_the_wal_is_refused_whole() {
    let rep = SyncRep::new(policy("a"), Lsn::new(50), 1).unwrap();
    rep.advance_wal_end(Lsn::new(100));
    rep.advance_wal_end(Lsn::new(60));
    let mut a = connect_at(&rep, "a", 10);
    let replies = [positions(101, 90, 90), positions(90, 101, 90), positions(90, 90, 101)];
    for (reply, level) in replies.into_iter().zip(Level::ALL) {
        let error = a.reply(reply).unwrap_err();
        assert_eq!(
            (error.level(), error.reported().get(), error.wal_end().get()),
            (level, 101, 100)
        );
        assert!(error.to_string().contains("0/65") && error.to_string().contains("0/64"));
    }
    assert_eq!(rep.status().standbys()[0].snapshot().positions(), at(10));
    assert_eq!(rep.status().watermarks(), at(10));
    a.reply(at(100)).unwrap();
    assert!(rep.is_confirmed(Lsn::new(100), Level::Apply));
    assert!(!rep.is_confirmed(Lsn::new(101), Level::Apply));
}

#[test]
fn a_sender_that_panics_frees_its_slot_and_hands_over() {
    let rep = coordinator("a, b");
    let (a, _b) = (connect_at(&rep, "a", 1), connect_at(&rep, "b", 9));
    let sender = std::thread::spawn(move || panic!("{} fails", a.name()));
    assert!(sender.join().is_err());
    assert_eq!((rep.snapshots().iter().len(), flushed(&rep)), (1, 9));
}

#[test]
fn after_closing_nothing_is_decided_and_everything_succeeds() {
    let rep = coordinator("a");
    rep.close();
    let mut a = connect_at(&rep, "a", 5);
    a.set_state(State::Stopping);
    rep.set_policy(policy("ANY 1 (a)"));
    assert_eq!((flushed(&rep), rep.policy()), (0, policy("ANY 1 (a)")));
    assert_eq!(roles(&rep), [(1, Quorum)]);
}

#[test]
fn a_snapshot_has_what_was_registered() {
    let rep = coordinator("a");
    let standby = Standby::new("A").kind(Kind::Logical).state(State::Backup).voting(false);
    let a = rep.register(standby).unwrap();
    let status = rep.status();
    let (row, data) = (&status.standbys()[0], status.standbys()[0].snapshot());
    assert_eq!((row.name(), row.identity()), ("A", "a"));
    assert_eq!(
        (data.kind(), data.state(), data.is_voting()),
        (Kind::Logical, State::Backup, false)
    );
    assert!(a.snapshot().is_me() && !data.is_me());
}

#[test]
fn catching_up_is_potential_and_non_voting_is_async() {
    let rep = coordinator("ANY 1 (a, b)");
    let (mut a, mut b) = (connect_at(&rep, "a", 1), connect_at(&rep, "b", 1));
    a.set_state(State::Catchup);
    b.set_voting(false);
    assert_eq!(roles(&rep), [(1, Potential), (0, Async)]);
}

#[test]
fn a_member_plays_no_larger_part_than_its_group() {
    let rep = coordinator("FIRST 1 (ANY 2 (n1, n2), ALL (far), FIRST 1 (x, n1))");
    let _senders = ["n1", "far", "x"].map(|name| connect_at(&rep, name, 1));
    assert_eq!(roles(&rep), [(1, Quorum), (2, Sync), (3, Potential)]);
    let _n2 = connect_at(&rep, "n2", 1);
    assert_eq!(roles(&rep), [(1, Quorum), (2, Potential), (3, Potential), (1, Quorum)]);
    rep.set_policy(policy("ANY 1 (FIRST 1 (n1, n2), far)"));
    assert_eq!(roles(&rep), [(1, Quorum), (1, Quorum), (0, Async), (1, Potential)]);
}

#[test]
fn the_table_keeps_names_inert() {
    let rep = SyncRep::new(policy("a, \"b\n\""), Lsn::new(255), 4).unwrap();
    let _senders = [connect_at(&rep, "a", 16), connect(&rep, "\x1b[2J\u{202e}")];
    let _wait = flush_wait(&rep, 17);
    let expected = r#"policy FIRST 1 (a, "b\n"); WAL ends at 0/FF
name               state      write  flush  apply  priority  sync_state  flush_lag
a                  streaming  0/10   0/10   0/10   1         sync
\u{1b}[2J\u{202e}  streaming  0/0    0/0    0/0    0         async
(confirmed)                   0/10   0/10   0/10
(waiting)                     0      1      0
absent: "b\n"
unconfirmed: 239 bytes at write, 239 bytes at flush, 239 bytes at apply"#;
    assert_eq!(rep.status().to_string(), expected);
}
