//! What the relay keeps on disk: when it goes, and what happens when the disk or the upstream lies.

use std::fs;

use crate::script::*;
use crate::{lab, status, until, until_status_says};

const KEEP_NOTHING: &[&str] = &["--policy", "a", "--keep", "0"];

#[test]
fn wal_goes_only_when_confirmed_and_past_every_slot_standby_and_the_keep_size() {
    let mut rig = Rig::new(&["--policy", "a", "--keep", "2MB"]);
    let mut admin = Peer::client(&rig.relay, "test");
    admin.query("CREATE_REPLICATION_SLOT \"s\" PHYSICAL (RESERVE_WAL)");
    rig.write(START, 12 * SEGMENT);
    let (mut a, mut b) = (rig.standby("a"), rig.standby("b"));
    let mut slotted = Peer::standby(&rig.relay, "c", "SLOT s", START);
    // Each step would remove more in the same sweep, if its one holder were overlooked.
    let starts_at = |first: u64| {
        until("WAL is removed", || {
            status(&rig.lab, &rig.relay)["oldest_wal"] != format!("0/{:X}00000", first - 1)
        });
        assert_eq!(rig.segments(), Vec::from_iter(first..=12));
    };
    [&mut a, &mut b, &mut slotted]
        .into_iter()
        .for_each(|peer| peer.receive_wal(START, 12 * SEGMENT));

    a.reply([6 * SEGMENT + 1; 3]);
    slotted.reply([7 * SEGMENT; 3]);
    b.reply([9 * SEGMENT - 1; 3]);
    drop((a, slotted));
    starts_at(6);
    let mut a = Peer::standby(&rig.relay, "a", "", 12 * SEGMENT);
    a.reply([12 * SEGMENT; 3]);
    starts_at(7);
    assert!(admin.query("DROP_REPLICATION_SLOT s").contains("C:DROP"));
    starts_at(8);
    drop(b);
    until("only the keep size is left", || rig.segments()[0] == 10);
    assert!(
        admin
            .query("START_REPLICATION 0/900000")
            .contains("000000010000000000000009 has already been removed")
    );
}

#[test]
fn a_slot_past_its_cap_is_lost_and_a_temporary_one_goes_with_its_client() {
    let mut rig = Rig::new(&[KEEP_NOTHING, &["--max-slot-keep", "1MB"]].concat());
    let mut admin = Peer::client(&rig.relay, "test");
    admin.query("CREATE_REPLICATION_SLOT s PHYSICAL");
    assert!(admin.query("CREATE_REPLICATION_SLOT s PHYSICAL").contains("42710"));
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT t TEMPORARY PHYSICAL");
    until("t is gone", || status(&rig.lab, &rig.relay)["slots"].as_array().unwrap().len() == 1);
    rig.write(START, 8 * SEGMENT);
    Peer::standby(&rig.relay, "a", "", 8 * SEGMENT).reply([8 * SEGMENT; 3]);
    until_status_says(&rig.lab, &rig.relay, "slot s is lost");
    assert!(admin.query("START_REPLICATION SLOT s 0/800000").contains("is lost"));
}

#[test]
fn after_a_kill_the_last_segment_is_fetched_again_and_nothing_is_claimed() {
    let (mut rig, end) = (Rig::new(&["--policy", "a"]), 6 * SEGMENT + 20_000);
    rig.write(START, end);
    Peer::standby(&rig.relay, "a", "", end).reply([end; 3]);
    rig.primary.settles_at([end; 3]);
    // As if the power had failed with this page unwritten.
    let last = fs::File::options().write(true).open(rig.lab.path("wal/000000010000000000000006"));
    std::os::unix::fs::FileExt::write_all_at(&last.unwrap(), &[0; 8192], 8192).unwrap();

    assert_eq!(rig.restart(LOG, &["--policy", "a"]), Some(6 * SEGMENT));
    rig.primary.settles_at([0; 3]);
    rig.write(6 * SEGMENT, end);
    rig.standby("b").receive_wal(START, end);
    assert!(
        fs::read(rig.lab.path("wal/000000010000000000000006")).unwrap()[..20_000]
            == wal(6 * SEGMENT..end)
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_stops_acknowledgements_until_there_is_room() {
    let (mut rig, end) = (Rig::new(KEEP_NOTHING), 6 * SEGMENT + 100);
    let obstacle = rig.lab.path("wal/incomplete.tmp");
    std::os::unix::fs::symlink("/dev/full", &obstacle).unwrap();
    let mut a = Peer::standby(&rig.relay, "a", "", end);
    a.reply([end; 3]);
    rig.primary.send_wal(START, end);
    while let Some([_, flush, _]) = rig.primary.next_report() {
        assert!(flush < 6 * SEGMENT);
    }
    until_status_says(&rig.lab, &rig.relay, "No space left");

    fs::remove_file(obstacle).unwrap();
    assert_eq!(rig.accept(LOG), Some(START));
    rig.write(START, end);
    rig.primary.settles_at([end; 3]);
}

#[test]
fn another_system_timeline_or_history_stops_the_relay_and_changes_nothing() {
    let mut rig = Rig::new(KEEP_NOTHING);
    rig.write(START, START + 100);
    let files = |rig: &Rig| {
        let paths = fs::read_dir(rig.lab.path("wal")).unwrap().map(|entry| entry.unwrap().path());
        std::collections::BTreeMap::from_iter(paths.map(|path| (path.clone(), fs::read(path).ok())))
    };
    let before = files(&rig);
    for (log, complaint) in [
        (
            Log { system: 8, ..LOG },
            "is system 8, timeline 1 (1 MB segments), but the stored WAL is of system 7,",
        ),
        (
            Log { timeline: 2, ..LOG },
            "timeline 2 (1 MB segments), but the stored WAL is of system 7, timeline 1",
        ),
        (Log { end: START - 1, ..LOG }, "ends at 0/4FFFFF, before the stored WAL at 0/500000"),
        (Log { slot: 0, ..LOG }, "no longer has the slot"),
        (LOG, "differs from the stored WAL at 0/500000"),
    ] {
        if rig.restart(log, KEEP_NOTHING).is_some() {
            rig.primary.send_bytes(START, &[255; 200]);
        }
        assert!(!rig.relay.process.exit().unwrap().success());
        assert!(rig.relay.process.log().contains(complaint) && files(&rig) == before);
    }
}

#[test]
fn a_standby_that_stops_reading_costs_little_memory_and_holds_up_nobody() {
    let (mut rig, end) = (Rig::new(&["--policy", "a"]), START + 48 * SEGMENT);
    let _stuck = rig.standby("stuck");
    rig.write(START, end);
    Peer::standby(&rig.relay, "a", "", end).reply([end; 3]);
    rig.primary.settles_at([end; 3]);
    // What it has been sent is what sockets and the relay hold for it.
    let sent: syncrep::Lsn =
        status(&rig.lab, &rig.relay)["standbys"][0]["sent"].as_str().unwrap().parse().unwrap();
    assert!(sent.get() < START + 24 * SEGMENT, "{sent}");
}

#[test]
fn the_stored_sample_opens_and_a_directory_has_one_relay() {
    let lab = lab();
    fs::create_dir(lab.path("wal")).unwrap();
    fs::write(
        lab.path("wal/relay.json"),
        include_str!("../../../tests/data/formats/relay-v1/relay.json"),
    )
    .unwrap();
    fs::write(lab.path("wal/000000010000000000000005"), wal(START..START + SEGMENT)).unwrap();
    let mut rig = Rig::with(lab, LOG, KEEP_NOTHING);
    rig.write(START, START + 100);

    let second =
        ["run", "--upstream", "", "--wal-dir", "wal", "--policy", "a", "--listen", "127.0.0.1:0"];
    let upstream = crate::cluster::conninfo(rig.relay.port, "second");
    let second = second.map(|word| if word.is_empty() { &upstream } else { word });
    let error = crate::cluster::output(rig.lab.relay_command().args(second)).unwrap_err();
    assert!(error.to_string().contains("another relay is using"));
}
