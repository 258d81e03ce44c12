// Runs `stay_available` of policies.md, as the end of that example.
{
    let (strict, relaxed): (Policy, Policy) =
        ("ANY 2 (a, b)".parse().unwrap(), "ANY 1 (a)".parse().unwrap());
    let (commit, (disk, writes)) = (Lsn::new(100), std::sync::mpsc::channel());
    let rep = SyncRep::new(strict.clone(), commit, 8).unwrap();
    let mut a = rep.register(Standby::new("a")).unwrap();
    a.reply(Positions::all(commit)).unwrap();
    let (host, plan) = (rep.clone(), (strict.clone(), relaxed.clone(), Duration::from_millis(10)));
    let store = move |list: &[Policy]| Ok(disk.send((list.to_vec(), host.policy())).unwrap());
    let host = rep.clone();
    let thread =
        std::thread::spawn(move || stay_available(&host, plan, vec![host.policy()], store));
    let stores = |from: &Policy, to: &Policy| {
        assert_eq!(writes.recv().unwrap(), (vec![from.clone(), to.clone()], from.clone()));
        assert_eq!(writes.recv().unwrap(), (vec![to.clone()], to.clone()));
    };
    rep.wait(commit, Level::Flush).block().unwrap();
    stores(&strict, &relaxed);
    let mut b = rep.register(Standby::new("b")).unwrap();
    b.reply(Positions::all(commit)).unwrap();
    stores(&relaxed, &strict);
    drop(b);
    stores(&strict, &relaxed);
    rep.close();
    thread.join().unwrap().unwrap();
}
