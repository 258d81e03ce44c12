//! Who gets in, what bad clients can do, and how the policy is given.

use std::fs;
use std::io::Write;

use crate::script::*;
use crate::{http_get, lab, status, until, until_logged, until_status_says};
use syncrep_lab::{Signal, conninfo, free_port, output};

#[test]
fn garbage_and_oversized_messages_end_only_their_own_connection() {
    let mut rig = Rig::new(&["--policy", "a"]);
    let mut a = rig.standby("a");
    let mut rng = fastrand::Rng::with_seed(1);
    let noise: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(500).collect();
    let inputs: [&[u8]; 6] = [
        b"GET / HTTP/1.1\r\n\r\n",
        b"Q\x3f\0\0\0 and so on",
        b"d\0\0\x27\x11 and so on",
        b"\0\0\0\x02\0\0\0\0",
        b"?\0\0\0\x04\0\0\0",
        &noise,
    ];
    for input in inputs {
        for mut peer in [Peer::connect(&rig.relay), Peer::client(&rig.relay, "x"), rig.standby("x")]
        {
            peer.0.write_all(input).unwrap();
            while peer.read().is_some() {}
        }
    }
    let mut short = rig.standby("x");
    short.send(b"d", b"r short");
    while short.read().is_some() {}
    assert!(Peer::client(&rig.relay, "x").query("SELECT 1").contains("does not know this command"));

    rig.write(START, START + 100);
    a.reply([START + 100; 3]);
    rig.primary.settles_at([START + 100; 3]);
    assert!(!rig.relay.process.log().contains("panicked"));
}

#[test]
fn strangers_get_no_wal_and_are_limited_in_number_and_time() {
    let lab = lab();
    crate::write_password(&lab, "secret");
    let mut rig = Rig::with(lab, LOG, &["--policy", "a", "--password-file", "password"]);
    let mut eager = Peer::connect(&rig.relay);
    eager.log_in("a");
    let answer = eager.query("START_REPLICATION 0/500000");
    assert!(answer.contains("authentication failed") && !answer.contains("W:"), "{answer}");

    rig.restart(LOG, &["--policy", "a", "--login-timeout", "3600"]);
    let _idle: Vec<_> = (0..64).map(|_| Peer::connect(&rig.relay)).collect();
    assert_eq!(Peer::connect(&rig.relay).read(), None);

    rig.restart(LOG, &["--policy", "a", "--login-timeout", "1", "--standby-timeout", "1"]);
    let mut silent = rig.standby("a");
    assert_eq!(Peer::connect(&rig.relay).read(), None);
    assert_eq!(std::iter::from_fn(|| silent.read()).count(), 2, "a request and a ping");
}

#[test]
fn bad_options_are_refused_before_anything_is_touched() {
    let lab = lab();
    fs::write(lab.path("blank"), "\u{feff} \r\n").unwrap();
    fs::write(lab.path("utf16"), b"\xff\xfea\0").unwrap();
    crate::write_password(&lab, "secret");
    fs::write(lab.path("shared"), "secret").unwrap();
    fs::set_permissions(lab.path("shared"), std::os::unix::fs::PermissionsExt::from_mode(0o644))
        .unwrap();
    let upstream = conninfo(free_port().unwrap(), "relay");
    for (options, complaint) in [
        (&["--policy", ""][..], "policy is empty"),
        (&["--policy-file", "blank"], "policy is empty"),
        (&["--policy-file", "utf16"], "not UTF-8"),
        (&["--policy-file", "/dev/zero"], "longer than the limit"),
        (&["--policy", "pg-1"], "double quotes"),
        (&["--policy", "a"], "standbys need a password"),
        (&["--policy", "a", "--trust", "--listen", "0.0.0.0:0"], "needs --password-file"),
        (
            &["--policy", "a", "--password-file", "password", "--listen", "0.0.0.0:0"],
            "--plain-text",
        ),
        (&["--policy", "a", "--password-file", "shared"], "chmod 600"),
        (&["--policy", "a", "--non-voting", "\"a,b\""], "is one name"),
        (&["--policy", "a", "password=hunter2"], "unexpected argument"),
        (&["--policy", "a", "--trust", "--listen", "postgres://me:hunter2@x"], "cannot listen"),
        (&["--policy", "a", "--slot", "x\"y"], "lower-case letters"),
    ] {
        let mut command = lab.relay_command();
        command.args(["run", "--upstream", &upstream, "--wal-dir", "wal"]).args(options);
        let mut relay = lab.spawn("relay", &mut command).unwrap();
        assert!(!relay.exit().unwrap().success());
        let message = relay.log();
        assert!(message.contains(complaint) && !message.contains("hunter2"), "{message}");
    }
    assert!(!lab.path("wal").exists());
    let checked = output(lab.relay_command().args(["check", "any 3(a,b)"])).unwrap();
    assert!(checked.starts_with("ANY 3 (a, b)\nwarning: "));

    fs::write(lab.path("zones"), "# One in each.\r\nALL (a, # east\r\n b)\r\n").unwrap();
    let check = |argument| output(lab.relay_command().args(["check", "--policy-file", argument]));
    assert_eq!([check("zones").unwrap(), check("./zones").unwrap()], ["ALL (a, b)"; 2]);
    assert!(check("./missing").unwrap_err().to_string().contains("No such file"));
}

#[test]
fn sighup_reads_the_policy_again_and_a_bad_one_changes_nothing() {
    let lab = lab();
    fs::write(lab.path("policy"), "\u{feff}ANY 2 (a, b)\r\n").unwrap();
    let mut rig = Rig::with(lab, LOG, &["--policy-file", "policy"]);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply([START + 100; 3]);
    for (text, logged) in
        [("ANY 1 (a", "expected"), ("\n", "is empty"), ("ANY 1 (a, b)\n", "ANY 1 (a, b)")]
    {
        assert_eq!(status(&rig.lab, &rig.relay)["policy"], "ANY 2 (a, b)");
        fs::write(rig.lab.path("policy"), text).unwrap();
        rig.relay.process.signal(Signal::HUP).unwrap();
        until(logged, || rig.relay.process.log().contains(logged));
    }
    rig.primary.settles_at([START + 100; 3]);
}

#[test]
fn names_stay_text_in_the_log_the_status_and_the_metrics() {
    let address = format!("127.0.0.1:{}", free_port().unwrap());
    let rig = Rig::new(&["--policy", "*", "--metrics", &address]);
    let _twins = [(); 2].map(|()| rig.standby("x\"\n\x1b"));
    until_status_says(&rig.lab, &rig.relay, r#""x\"\n\u{1b}" are connected under one identity"#);
    until_logged(&rig.relay, "they share one vote");
    let log = rig.relay.process.log();
    assert!(!log.contains('\x1b') && !log.contains("\"\n\\"));

    let page = http_get(&address, "/metrics");
    assert!(page.contains(&format!("\nsyncrep_wal_end_bytes {START}\n")), "{page}");
    assert!(
        page.contains("\nsyncrep_standby_connections{standby=\"x\\\"\\n\\\\u{1b}\"} 2\n"),
        "{page}"
    );
}

#[test]
fn a_client_cannot_idle_or_make_slots_without_end() {
    let rig = Rig::new(&["--policy", "a", "--max-standbys", "1", "--standby-timeout", "2"]);
    let mut client = Peer::client(&rig.relay, "x");
    assert!(client.query("CREATE_REPLICATION_SLOT s TEMPORARY PHYSICAL").contains("C:CREATE"));
    assert!(
        client.query("CREATE_REPLICATION_SLOT t TEMPORARY PHYSICAL").contains("--max-standbys")
    );
    assert_eq!(client.read(), None);
}

#[test]
fn a_non_voter_has_no_vote_however_its_name_was_typed() {
    for names in ["\"pg-1\"", "pg-1,pg-2", "pg-1 "] {
        let rig = Rig::new(&["--policy", "*", "--non-voting", names]);
        let mut standby = rig.standby("pg-1");
        standby.reply([START; 3]);
        until_status_says(&rig.lab, &rig.relay, "it is excluded by --non-voting");
    }
}

#[test]
fn the_servers_of_a_demo_let_no_other_user_in() {
    let lab = lab().private().unwrap();
    let primary = lab.primary("primary", 1).unwrap();
    let relay = lab
        .relay(&conninfo(primary.port, "relay"), free_port().unwrap(), &["--policy", "a"])
        .unwrap();
    for port in [primary.port, relay.port] {
        let mut psql = lab.program("psql");
        psql.args(["-Xwd", &(conninfo(port, "a") + " replication=true"), "-c", "IDENTIFY_SYSTEM"]);
        output(&mut psql).unwrap();
        assert!(
            output(psql.env_remove("PGPASSWORD"))
                .unwrap_err()
                .to_string()
                .contains("no password supplied")
        );
    }
}
