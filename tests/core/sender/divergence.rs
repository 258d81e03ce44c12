//! The primary was restored to 64, and b still has 128 bytes of the log from before.

use super::*;

fn start(rep: &SyncRep, name: &str, from: u64) -> Result<Rig, Disconnect> {
    Rig::try_on(rep, Standby::new(name), from, config())
}

/// The WAL has reached 80 when b is refused, and 200 afterwards.
fn after_a_refusal() -> SyncRep {
    let rep = with_wal("ANY 1 (b, c)", 64);
    rep.advance_wal_end(Lsn::new(80));
    assert!(matches!(start(&rep, "b", 128), Err(Disconnect::StartBeyondWalEnd { .. })));
    rep.advance_wal_end(Lsn::new(200));
    rep
}

#[test]
fn a_standby_that_was_ahead_stays_refused_until_it_has_gone_back() {
    let rep = after_a_refusal();
    for (name, from) in [("b", 128), ("B", 128), ("b", 80), ("b", 65)] {
        let refusal = start(&rep, name, from).err().unwrap().to_string();
        assert!(refusal.contains("0/40"), "{refusal}");
    }
    assert!(start(&rep, "c", 128).is_ok());

    let mut b = start(&rep, "b", 64).unwrap();
    b.drain(0);
    b.reply(0, at(200), false);
    assert_eq!(flushed(&rep), 200);
    assert!(start(&rep, "b", 200).is_ok());
}

/// PostgreSQL's clients start at the beginning of a segment, and then report all that they have.
#[test]
fn a_standby_that_starts_early_and_replies_ahead_must_show_that_it_has_gone_back() {
    let rep = with_wal("b", 64);
    assert!(!start(&rep, "b", 0).unwrap().reply(0, at(128), false));
    rep.advance_wal_end(Lsn::new(200));

    for (has, is_accepted) in [(128, false), (65, false), (64, true)] {
        let mut b = start(&rep, "b", 0).unwrap();
        assert_eq!((b.drain(0), b.sent()), (vec![keepalive(0, true)], 0));
        assert_eq!((b.reply(0, at(has), false), flushed(&rep)), (is_accepted, 0));
    }
    assert_eq!(start(&rep, "b", 150).unwrap().poll(0), send(150, 200));
}

#[test]
fn the_host_may_say_that_it_was_rebuilt() {
    let rep = after_a_refusal();
    assert_eq!(["c", "B", "b"].map(|name| rep.readmit(&Standby::new(name))), [false, true, false]);
    assert!(start(&rep, "b", 128).is_ok());
}

#[test]
fn a_consumer_that_was_ahead_stays_refused_too() {
    let (rep, now) = (with_wal("", 64), Instant::now());
    let resume = |at| {
        let mut sender =
            Sender::new(&rep, Standby::new("cdc").kind(Kind::Logical), config()).unwrap();
        sender.resume(Lsn::new(10), Lsn::new(at), now)
    };
    assert!(matches!(resume(128), Err(Disconnect::StartBeyondWalEnd { .. })));
    rep.advance_wal_end(Lsn::new(200));
    assert!(matches!(resume(128), Err(Disconnect::Diverged { .. })));
    assert_eq!([resume(64), resume(128)], [Ok(()), Ok(())]);
}

#[test]
fn strangers_past_the_limit_are_forgotten_and_members_never() {
    let rep = with_wal("b", 64);
    for name in (0..=syncrep::limits::WALSND_SLOTS).map(|n| n.to_string()).chain(["b".into()]) {
        assert!(start(&rep, &name, 128).is_err());
    }
    let remembered = ["0", "16384", "b"].map(|name| rep.readmit(&Standby::new(name)));
    assert_eq!(remembered, [true, false, true]);
}

#[test]
fn a_standby_that_only_seems_to_have_gone_back_is_found_out() {
    for is_refused_at_its_start in [true, false] {
        let rep = with_wal("b", 64);
        let first = start(&rep, "b", if is_refused_at_its_start { 128 } else { 0 });
        assert!(!first.is_ok_and(|mut b| b.reply(0, at(128), false)));
        rep.advance_wal_end(Lsn::new(200));

        let mut b = start(&rep, "b", 0).unwrap();
        assert!(b.reply(0, at(0), false) && !b.reply(0, at(128), false));
        assert!(start(&rep, "b", 128).is_err() && flushed(&rep) == 0);
    }
}

#[test]
fn a_consumer_that_cannot_be_asked_whether_it_has_gone_back_is_refused() {
    let rep = with_wal("cdc", 64);
    assert!(!Rig::consumer(&rep, "cdc", 10).reply(0, at(128), false));
    let again = Rig::try_on(&rep, Standby::new("cdc").kind(Kind::Logical), 10, config());
    assert!(matches!(again, Err(Disconnect::Diverged { .. })));
}
