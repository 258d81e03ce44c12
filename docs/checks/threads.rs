// Runs `run` of integration.md, as the end of that example.
{
    use syncrep::*;
    let rep = SyncRep::new("a".parse().unwrap(), Lsn::new(3), 4).unwrap();
    let mut sender = Sender::new(&rep, Standby::new("a"), Default::default()).unwrap();
    sender.start(Lsn::ZERO, Instant::now()).unwrap();
    sender.stop();
    let (socket, inbox) = mpsc::channel();
    let reply = StandbyMessage::Reply {
        positions: Positions::all(Lsn::new(3)),
        time: Default::default(),
        reply_requested: false,
    };
    run(sender, (Nudge(socket.clone()), inbox), b"wal", |_| socket.send(Some(reply)).unwrap())
        .unwrap();
    assert!(rep.is_confirmed(Lsn::new(3), Level::Flush));
}
