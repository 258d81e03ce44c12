//! What the relay keeps on disk: when it goes, and what happens when the disk or the upstream lies.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::script::*;
use crate::{NEEDS_OPERATOR, lab, status, until, until_logged, until_status_says};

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
    let read = admin.query("READ_REPLICATION_SLOT s");
    assert!(read.contains("physical") && !read.contains("0/5"), "its position is null: {read}");
}

#[test]
fn after_a_kill_the_last_segment_is_fetched_again_and_nothing_is_claimed() {
    let (mut rig, end) = (Rig::new(&["--policy", "a"]), 6 * SEGMENT + 20_000);
    rig.write(START, end);
    Peer::standby(&rig.relay, "a", "", end).reply([end; 3]);
    rig.primary.settles_at([end; 3]);
    // As if the power had failed with this page unwritten, and the record of progress torn.
    fs::write(rig.lab.path("wal/progress"), [0; 72]).unwrap();
    let last = fs::File::options().write(true).open(rig.lab.path("wal/000000010000000000000006"));
    std::os::unix::fs::FileExt::write_all_at(&last.unwrap(), &[0; 8192], 8192).unwrap();

    assert_eq!(rig.restart(LOG, &["--policy", "a"]), Some(6 * SEGMENT));
    rig.primary.reports_nothing();
    rig.write(6 * SEGMENT, end);
    rig.standby("b").receive_wal(START, end);
    assert!(
        fs::read(rig.lab.path("wal/000000010000000000000006")).unwrap()[..20_000]
            == wal(6 * SEGMENT..end)
    );
}

/// What is left of a segment that did not fit would hold the room that trimming needs.
#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_stops_acknowledgements_and_leaves_no_temporary_file() {
    let (mut rig, end) = (Rig::new(KEEP_NOTHING), 6 * SEGMENT + 100);
    let obstacle = rig.lab.path("wal/incomplete.tmp");
    std::os::unix::fs::symlink("/dev/full", &obstacle).unwrap();
    let mut a = Peer::standby(&rig.relay, "a", "", end);
    a.reply([end; 3]);
    rig.primary.send_wal(START, end);
    while let Some([_, flush, _]) = rig.primary.next_report() {
        assert!(flush < 6 * SEGMENT);
    }
    until_logged(&rig.relay, "No space left");
    assert!(obstacle.symlink_metadata().is_err());

    assert_eq!(rig.accept(LOG), Some(START));
    rig.write(START, end);
    rig.primary.settles_at([end; 3]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_reserve_is_given_up_when_the_slots_cannot_be_synced() {
    let mut rig = Rig::new(KEEP_NOTHING);
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT s PHYSICAL");
    let (reserve, obstacle) = (rig.lab.path("wal/reserve"), rig.lab.path("wal/slots/slot-s.tmp"));
    until("there is a reserve", || reserve.exists());
    fs::create_dir(&obstacle).unwrap();
    rig.write(START, 7 * SEGMENT);
    let mut a = Peer::standby(&rig.relay, "a", "SLOT s", 7 * SEGMENT);
    a.reply([7 * SEGMENT; 3]);
    until("the reserve is given up", || !reserve.exists());
    fs::remove_dir(obstacle).unwrap();
    until("WAL is removed, and the reserve is back", || rig.segments() == [7] && reserve.exists());
}

#[test]
fn another_system_or_history_stops_the_relay_and_changes_no_wal() {
    let mut rig = Rig::new(KEEP_NOTHING);
    rig.write(START, START + 100);
    let mut a = rig.standby("a");
    a.reply([START + 100; 3]);
    rig.primary.settles_at([START + 100; 3]);
    let files = |rig: &Rig| {
        ["relay.json", "000000010000000000000005"]
            .map(|name| fs::read(rig.lab.path("wal").join(name)).unwrap())
    };
    let before = files(&rig);
    for (log, complaint) in [
        (
            Log { system: 8, ..LOG },
            "is system 8, timeline 1 (1 MB segments), but the stored WAL is of system 7,",
        ),
        (Log { end: START + 99, ..LOG }, "ends at 0/500063, before the stored WAL at 0/500064"),
        (Log { slot: 0, ..LOG }, "no longer has the slot"),
        (Log { version: "14.9", ..LOG }, "the oldest that the relay supports is 15"),
        (LOG, "differs from the stored WAL at 0/500000"),
    ] {
        if rig.restart(log, KEEP_NOTHING).is_some() {
            rig.primary.send_bytes(START, &[255; 200]);
        }
        assert_eq!(rig.relay.process.exit().unwrap().code(), NEEDS_OPERATOR);
        assert!(rig.relay.process.log().contains(complaint) && files(&rig) == before);
    }
}

/// The last segment is empty, as after a switch, and so has nothing to compare.
#[test]
fn other_wal_is_noticed_at_the_end_of_the_segment_before() {
    let mut rig = Rig::new(&["--policy", "a"]);
    rig.write(START, START + SEGMENT);
    assert_eq!(rig.reconnect(LOG), Some(START + SEGMENT));
    assert_eq!(rig.reconnect(Log { has_other_wal: true, ..LOG }), None);
    until_logged(&rig.relay, "differs from the stored WAL");
}

#[test]
fn an_upstream_that_is_itself_a_copy_may_be_behind_for_a_while() {
    let mut rig = Rig::new(KEEP_NOTHING);
    rig.write(START, START + 100);
    rig.set_log(Some(Log { is_standby: true, end: START, ..LOG }));
    rig.primary.0.shutdown(std::net::Shutdown::Both).unwrap();
    until_status_says(&rig.lab, &rig.relay, "may yet catch up");
    assert_eq!(rig.accept(Log { is_standby: true, ..LOG }), Some(START));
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

fn with_samples(samples: &[(&str, &str)]) -> Rig {
    let (lab, formats) =
        (lab(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/data/formats"));
    fs::create_dir_all(lab.path("wal/slots")).unwrap();
    for (sample, name) in samples {
        fs::copy(formats.join(sample), lab.path("wal").join(name)).unwrap();
    }
    fs::write(lab.path("wal/000000010000000000000005"), wal(START..START + SEGMENT)).unwrap();
    Rig::with(lab, Log { slot: START + 50, ..LOG }, KEEP_NOTHING)
}

#[test]
fn a_directory_of_version_1_is_migrated_with_its_slots() {
    let samples = [
        ("relay-v1/relay.json", "relay.json"),
        ("slot-v1/slot-sample.state", "slots/slot-sample.state"),
    ];
    let mut rig = with_samples(&samples);
    rig.write(START, START + 100);
    assert!(fs::read_to_string(rig.lab.path("wal/relay.json")).unwrap().contains(r#""format": 2"#));
    let slot = &status(&rig.lab, &rig.relay)["slots"][0];
    assert_eq!([&slot["name"], &slot["restart"]], ["sample", "1/10"]);
    // The upstream's slot is the only record of what that release confirmed, and new slots start
    // there.
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT a PHYSICAL");
    assert_eq!(status(&rig.lab, &rig.relay)["slots"][0]["restart"], "0/500032");
}

#[test]
fn a_directory_of_version_2_opens_and_has_one_relay() {
    let names = ["relay.json", "progress", "refused.json"];
    let samples = names.map(|name| format!("relay-v2/{name}"));
    let rig = with_samples(&Vec::from_iter(samples.iter().map(String::as_str).zip(names)));
    let report = status(&rig.lab, &rig.relay);
    assert_eq!(report["wal_end"], "0/500064");
    assert!(report["refused"]["stray"].is_string());

    let upstream = syncrep_lab::conninfo(rig.relay.port, "second");
    let refused = crate::bare_relay(&rig.lab, &upstream).output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("another relay is using"));
    assert_eq!(refused.status.code(), Some(1), "the other may be about to stop");
}

#[test]
fn files_are_private_in_a_directory_that_the_operator_made() {
    let lab = lab();
    fs::create_dir(lab.path("wal")).unwrap();
    let rig = Rig::with(lab, LOG, KEEP_NOTHING);
    Peer::client(&rig.relay, "test").query("CREATE_REPLICATION_SLOT s PHYSICAL");
    for name in ["000000010000000000000005", "progress", "slots", "slots/slot-s.state"] {
        assert_eq!(
            fs::metadata(rig.lab.path("wal").join(name)).unwrap().mode() & 0o077,
            0,
            "{name}"
        );
    }
}
