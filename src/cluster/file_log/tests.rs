//! The writer and the catalog, on a file system that fails at every step in turn.

mod power;

use fastrand::Rng;

use self::power::{Disk, Failure};
use super::*;
use crate::cluster::damage::Damage;

fn record(payload: &[u8]) -> Vec<u8> {
    [&[0xF5, 0x52], &(payload.len() as u32).to_be_bytes()[..], payload].concat()
}

/// The synchronous part of a [`FileLog`]. Spares are filled at once.
struct Opened(Writer, Mutex<Batch>);

impl Opened {
    fn on(disk: &Disk) -> io::Result<Self> {
        let locked = LockedDirectory { directory: Arc::new(disk.clone()), _lock: None };
        let writer = Writer::open(Arc::new(locked), 8 << 10, Worker::INLINE)?;
        let unwritten = Mutex::new(Batch::new(writer.end()));
        Ok(Self(writer, unwritten))
    }

    fn commit(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1.lock().push(bytes);
        self.0.flush(&self.1)
    }

    /// Each trimmed byte reads as it is in `trimmed`.
    fn bytes_after(&self, trimmed: &[u8]) -> io::Result<Vec<u8>> {
        let start = self.0.end_of_records(0).map(|_| self.0.catalog().start())?;
        let kept = self.0.catalog().read(start, (self.0.end() - start) as usize)?;
        Ok([&trimmed[..start as usize], &kept].concat())
    }

    fn bytes(&self) -> io::Result<Vec<u8>> {
        self.bytes_after(&[])
    }
}

/// What the log may be, once the step under way has been cut short: all of `least`, and no more than
/// a prefix of `most`.
#[derive(Default)]
struct Allowed {
    least: Vec<u8>,
    most: Vec<u8>,
    /// It may have been trimmed up to here.
    start: usize,
}

/// Appends, truncates, trims and opens again. The log ends in mid-record half of the time.
fn work(disk: &Disk, rng: &mut Rng, allowed: &mut Allowed) -> io::Result<()> {
    let mut log = Opened::on(disk)?;
    allowed.least = log.bytes_after(&allowed.least)?;
    // The log, and the rest of its last record.
    let mut stream = allowed.least.clone();
    for _ in 0..12 {
        let end = allowed.least.len();
        match rng.u8(..9) {
            0 => log = Opened::on(disk)?,
            1 => {
                allowed.least.truncate(rng.usize(allowed.start..=end));
                log.0.truncate(allowed.least.len() as u64)?;
                log.1 = Mutex::new(Batch::new(log.0.end()));
                stream.clone_from(&allowed.least);
            }
            2 => {
                allowed.start = rng.usize(allowed.start..=end);
                log.0.trim(allowed.start as u64)?;
                assert_eq!(
                    log.0.catalog().start(),
                    end_of_records(&allowed.least[..allowed.start]) as u64
                );
            }
            _ => {
                let most = rng.choice([40, 3000, 3000, 140_000]).unwrap();
                let new_end = end + rng.usize(1..most);
                extend_with_records(&mut stream, new_end, rng);
                allowed.most = stream[..new_end].to_vec();
                log.commit(&stream[end..new_end])?;
                allowed.least.clone_from(&allowed.most);
            }
        }
        allowed.most.clone_from(&allowed.least);
    }
    Ok(())
}

fn end_of_records(log: &[u8]) -> usize {
    let next = |&at: &usize| {
        Some(at + 6 + u32::from_be_bytes(*log.get(at + 2..)?.first_chunk()?) as usize)
    };
    std::iter::successors(Some(0), next).take_while(|&end| end <= log.len()).last().unwrap()
}

/// A record that was cut short goes on with other bytes than it had.
fn extend_with_records(stream: &mut Vec<u8>, end: usize, rng: &mut Rng) {
    while end_of_records(stream) < end {
        let start = end_of_records(stream);
        let fresh = record(&vec![0; rng.usize(..(end - start).min(20_000) + 9)]);
        stream.extend(&fresh[(stream.len() - start).min(6)..6]);
        let length = u32::from_be_bytes(*stream[start + 2..].first_chunk().unwrap()) as usize;
        stream.resize(start + 6 + length, rng.u8(..));
    }
}

fn check(disk: &Disk, allowed: &Allowed, case: &str) {
    let log = Opened::on(disk).unwrap_or_else(|error| panic!("{case}: {error}"));
    assert!(log.0.catalog().start() <= allowed.start as u64, "{case}: too much is trimmed");
    let bytes = log.bytes_after(&allowed.least).unwrap_or_else(|error| panic!("{case}: {error}"));
    assert!(bytes.starts_with(&allowed.least), "{case}: synced bytes are lost");
    assert!(allowed.most.starts_with(&bytes), "{case}: it has bytes that it should not");
    assert_eq!(log.0.end_of_records(0).unwrap(), end_of_records(&bytes) as u64, "{case}");
}

/// Has each step of a few seeds' work in turn be the first to fail.
fn fail_at_every_step(
    failure: Failure,
    then: impl Fn(&Disk, &mut Rng, &mut Allowed, io::Error, &str),
) {
    let mut cases = 0;
    for seed in 0..3 {
        for step in 0.. {
            let (disk, mut allowed) = (Disk::failing_at(step, failure), Allowed::default());
            match work(&disk, &mut Rng::with_seed(seed), &mut allowed) {
                Err(error) => then(
                    &disk,
                    &mut Rng::with_seed(step),
                    &mut allowed,
                    error,
                    &format!("{seed}/{step}"),
                ),
                Ok(()) if disk.has_failed() => {
                    check(&disk.healed(), &allowed, "only a spare failed")
                }
                Ok(()) => break,
            }
            cases += 1;
        }
    }
    assert!(cases > 150, "{cases}");
}

#[test]
fn a_power_cut_at_any_step_loses_nothing_that_was_synced() {
    fail_at_every_step(Failure::Everything, |disk, rng, allowed, _, case| {
        check(&disk.after_power_cut(rng), allowed, case);
        // The remains of a torn batch must not come back, whatever is written after them.
        let disk = disk.after_power_cut(rng).failing_after(rng.u64(..60), Failure::Everything);
        let _ = work(&disk, rng, allowed);
        check(&disk.after_power_cut(rng), allowed, case);
    });
}

#[test]
fn what_is_found_after_a_kill_survives_a_power_cut() {
    fail_at_every_step(Failure::Everything, |disk, rng, allowed, _, case| {
        let disk = disk.healed();
        check(&disk, allowed, case);
        let found = Opened::on(&disk).unwrap().bytes_after(&allowed.least).unwrap();
        check(
            &disk.after_power_cut(rng),
            &Allowed { least: found.clone(), most: found, ..*allowed },
            case,
        );
    });
}

#[test]
fn a_full_disk_says_so_and_loses_nothing() {
    fail_at_every_step(Failure::NoRoom, |disk, rng, allowed, error, case| {
        assert_eq!(error.kind(), ErrorKind::StorageFull, "{case}");
        check(&disk.after_power_cut(rng), allowed, case);
        let disk = disk.healed();
        check(&disk, allowed, case);
        work(&disk, rng, allowed).unwrap();
        check(&disk, allowed, case);
    });
}

#[test]
fn after_a_failed_sync_nothing_more_is_written_or_synced() {
    let disk = Disk::default();
    let mut log = Opened::on(&disk).unwrap();
    log.commit(&record(b"one")).unwrap();
    disk.clone().failing_after(1, Failure::Everything);
    log.commit(&record(b"two")).unwrap_err();
    let steps = disk.healed().steps();
    for error in [
        log.commit(b"").unwrap_err(),
        log.commit(b"x").unwrap_err(),
        log.0.truncate(0).unwrap_err(),
    ] {
        assert!(error.to_string().starts_with("the log failed earlier"), "{error}");
    }
    assert_eq!(disk.steps(), steps);
}

/// Three segments, each with three batches of one record.
fn three_segments() -> (Disk, Vec<u8>) {
    let (disk, mut bytes) = (Disk::default(), Vec::new());
    for _ in 0..3 {
        let mut log = Opened::on(&disk).unwrap();
        for payload in ["one", "two", "six"].map(|text| record(text.as_bytes())) {
            log.commit(&payload).unwrap();
            bytes.extend(payload);
        }
    }
    assert_eq!(disk.segments().len(), 3);
    (disk, bytes)
}

const HEADER: usize = 32;
const RECORD: usize = 9;
const FRAME: usize = 36 + RECORD;

/// Requires the log to report damage from `intact_end` on, and to go on once it is cut there.
fn check_damage(disk: &Disk, bytes: &[u8], intact_end: usize, culprit: &str) {
    let before = disk.segments();
    let mut log = Opened::on(disk).unwrap();
    let error = log.bytes().unwrap_err();
    assert_eq!(
        Damage::of(&error).map(|it| it.intact_end().get()),
        Some(intact_end as u64),
        "{error}"
    );
    assert!(error.to_string().contains(culprit), "{error}");
    assert_eq!(disk.segments(), before);

    log.0.truncate(intact_end as u64).unwrap();
    log.1 = Mutex::new(Batch::new(log.0.end()));
    log.commit(&bytes[intact_end..]).unwrap();
    assert_eq!(Opened::on(disk).unwrap().bytes().unwrap(), bytes);
}

#[test]
fn a_flipped_bit_is_damage_unless_it_is_in_the_last_batch() {
    let (disk, bytes) = three_segments();
    for (index, name) in disk.segments().iter().enumerate() {
        for offset in 0..HEADER + 3 * FRAME {
            let flipped = disk.with_flipped_bit(name, offset);
            match offset.checked_sub(HEADER).map(|offset| 3 * index + offset / FRAME) {
                None => assert_eq!(Opened::on(&flipped).unwrap().bytes().unwrap(), bytes),
                Some(8) => {
                    assert_eq!(Opened::on(&flipped).unwrap().bytes().unwrap(), bytes[..8 * RECORD])
                }
                Some(frame) => check_damage(&flipped, &bytes, frame * RECORD, name),
            }
        }
    }
}

#[test]
fn a_hole_in_the_last_batch_is_a_torn_write_whatever_follows_it() {
    const PAYLOAD: usize = 64 * 1024;
    let (disk, long) = (Disk::default(), record(&[7; 3 * PAYLOAD]));
    let mut log = Opened::on(&disk).unwrap();
    log.commit(&long).unwrap();
    for frame in 0..3 {
        let torn = disk.with_flipped_bit(&disk.segments()[0], HEADER + frame * (36 + PAYLOAD) + 99);
        assert_eq!(Opened::on(&torn).unwrap().bytes().unwrap(), long[..frame * PAYLOAD]);
    }
}

#[test]
fn what_follows_damage_can_still_be_read_and_trimmed_to() {
    let (disk, bytes) = three_segments();
    let disk = disk.with_flipped_bit(&disk.segments()[2], HEADER + 1);
    let (mut log, after) = (Opened::on(&disk).unwrap(), 7 * RECORD);
    assert_eq!(log.0.end_of_records(after as u64).unwrap(), bytes.len() as u64);
    assert_eq!(log.0.catalog().read(after as u64, 2 * RECORD).unwrap(), bytes[after..]);
    log.0.trim((after + RECORD) as u64).unwrap();
    assert_eq!(Opened::on(&disk).unwrap().bytes_after(&bytes).unwrap(), bytes);
    assert_eq!(disk.segments().len(), 1);
}

#[test]
fn a_patch_mends_any_part_and_a_power_cut_meanwhile_harms_no_other() {
    let ((whole, bytes), mut rng) = (three_segments(), Rng::with_seed(0));
    for (frame, step) in (0..9).flat_map(|frame| (0..31).map(move |step| (frame, step))) {
        let disk = whole.copy();
        let mut log = Opened::on(&disk).unwrap();
        disk.flip_bit(&disk.segments()[frame / 3], HEADER + frame % 3 * FRAME + 40);
        let (start, end) = (frame * RECORD, (frame + 1) * RECORD);
        disk.clone().failing_after(step, Failure::Everything);
        let is_mended = log.0.mend(start as u64, &bytes[start..start + 4]).is_ok()
            && log.0.mend(start as u64 + 4, &bytes[start + 4..end]).is_ok();

        let log = Opened::on(&disk.after_power_cut(&mut rng)).unwrap();
        let read =
            |start: usize, end: usize| log.0.catalog().read(start as u64, end - start).unwrap();
        assert!(read(0, start) == bytes[..start] && read(end, bytes.len()) == bytes[end..]);
        assert!(is_mended || step < 30);
        assert!(!is_mended || log.bytes().unwrap() == bytes, "{frame}/{step}");
    }
}

#[test]
fn a_patch_is_cut_and_trimmed_with_the_log_and_can_be_mended_itself() {
    let (disk, bytes) = three_segments();
    disk.lose(&disk.segments()[1]);
    let mut log = Opened::on(&disk).unwrap();
    for _ in 0..2 {
        log.0.mend(3 * RECORD as u64, &bytes[3 * RECORD..6 * RECORD]).unwrap();
        assert_eq!(Opened::on(&disk.copy()).unwrap().bytes().unwrap(), bytes);
        disk.flip_bit(&disk.names_ending(".patch")[0], HEADER + 40);
    }
    log.0.mend(3 * RECORD as u64, &bytes[3 * RECORD..6 * RECORD]).unwrap();
    log.0.truncate(4 * RECORD as u64).unwrap();
    log.1 = Mutex::new(Batch::new(log.0.end()));
    log.commit(&record(b"other")).unwrap();
    assert_eq!(
        Opened::on(&disk.copy()).unwrap().bytes().unwrap(),
        [&bytes[..4 * RECORD], &record(b"other")].concat()
    );
    log.0.trim(4 * RECORD as u64).unwrap();
    assert!(disk.names_ending(".patch").is_empty());
}

#[test]
fn a_lost_file_or_a_bad_sector_is_damage_even_at_the_end() {
    let (disk, bytes) = three_segments();
    for (index, name) in disk.segments().iter().enumerate() {
        let [lost, spoilt] = [disk.copy(), disk.copy()];
        lost.lose(name);
        spoilt.spoil_sector(name, HEADER + 2 * FRAME);
        [lost, spoilt].iter().for_each(|disk| check_damage(disk, &bytes, 3 * index * RECORD, name));
    }
    disk.lose("head");
    check_damage(&disk, &bytes, 0, "head");
    assert_eq!(disk.segments().len(), 1);
}

#[test]
fn damage_to_a_segment_that_a_crash_left_unlisted_does_no_harm() {
    let (disk, bytes) = three_segments();
    let mut log = Opened::on(&disk).unwrap();
    // Its header is written and synced, and it is named.
    disk.clone().failing_after(4, Failure::Everything);
    log.commit(&record(b"x")).unwrap_err();
    let disk = disk.healed().with_flipped_bit(&disk.segments()[3], 0);
    assert_eq!(Opened::on(&disk).unwrap().bytes().unwrap(), bytes);
}

#[test]
fn nothing_is_appended_to_a_log_whose_end_is_lost() {
    let (disk, _) = three_segments();
    disk.lose(&disk.segments()[2]);
    assert!(Damage::of(&Opened::on(&disk).unwrap().commit(&record(b"x")).unwrap_err()).is_some());
}

#[test]
fn one_good_copy_of_the_head_is_enough() {
    let (disk, bytes) = three_segments();
    let half = disk.contents("head").len() / 2;
    for offset in (0..120).chain(half..half + 120) {
        assert_eq!(
            Opened::on(&disk.with_flipped_bit("head", offset)).unwrap().bytes().unwrap(),
            bytes
        );
    }
    disk.spoil_sector("head", 0);
    assert_eq!(Opened::on(&disk).unwrap().bytes().unwrap(), bytes);
    check_damage(&disk.with_flipped_bit("head", half + 9), &bytes, 0, "head");
}

#[test]
fn a_restart_is_made_whole_or_not_at_all() {
    let ((before, bytes), mut rng, mut outcomes) = (three_segments(), Rng::with_seed(0), [0, 0]);
    for step in (0..12).flat_map(|step| [step; 10]) {
        let disk = before.copy();
        let mut log = Opened::on(&disk).unwrap();
        disk.clone().failing_after(step, Failure::Everything);
        let is_done = log.0.restart(1000).is_ok();
        let log = Opened::on(&disk.after_power_cut(&mut rng)).unwrap();
        let is_made = (log.0.catalog().start(), log.0.end()) == (1000, 1000);
        assert!(is_made || (!is_done && log.bytes().unwrap() == bytes));
        outcomes[usize::from(is_made)] += 1;
    }
    assert!(outcomes.iter().all(|&count| count > 0));
}

#[test]
fn a_log_that_is_trimmed_takes_room_in_proportion_to_what_it_keeps() {
    const KEPT: u64 = 200_000;
    for payload in [&[7; 500][..], &[7; 20_000]] {
        let disk = Disk::default();
        let mut log = Opened::on(&disk).unwrap();
        while log.0.end() < 10 * KEPT {
            log.commit(&record(payload)).unwrap();
            let position = log.0.end().saturating_sub(KEPT);
            if position > log.0.catalog().start() + KEPT / 4 {
                log.0.trim(position).unwrap();
            }
            assert!(
                log.0.end() < 4 * KEPT || disk.bytes_used() < 2 * KEPT as usize,
                "{}",
                disk.bytes_used()
            );
        }
    }
}

#[test]
fn a_record_that_holds_a_copy_of_the_log_is_not_taken_for_frames() {
    let disk = Disk::default();
    let mut log = Opened::on(&disk).unwrap();
    (0..20).for_each(|_| log.commit(&record(b"one")).unwrap());
    let copy = disk.contents(&disk.segments()[0]);
    log.commit(&record(b"two")).unwrap();
    let synced = log.bytes().unwrap();
    let mut log = Opened::on(&disk).unwrap();
    log.commit(&record(&copy)).unwrap();
    let torn = disk.with_flipped_bit(&disk.segments().pop().unwrap(), HEADER);
    assert_eq!(Opened::on(&torn).unwrap().bytes().unwrap(), synced);
}

#[test]
fn any_stretch_is_read_back_across_more_segments_than_stay_open() {
    let (disk, mut rng, mut bytes) = (Disk::default(), Rng::with_seed(0), Vec::new());
    let mut log = Opened::on(&disk).unwrap();
    while disk.segments().len() < 20 {
        let record = record(&Vec::from_iter((0..rng.usize(..3000)).map(|_| rng.u8(..))));
        log.commit(&record).unwrap();
        bytes.extend(record);
        if rng.u8(..30) == 0 {
            log = Opened::on(&disk).unwrap();
        }
    }
    for _ in 0..300 {
        let start = rng.usize(..bytes.len());
        let length = rng.usize(..=(bytes.len() - start).min(50_000));
        assert!(log.0.catalog().read(start as u64, length).unwrap() == bytes[start..][..length]);
    }
    assert_eq!(log.0.catalog().read(1, bytes.len()).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}

#[test]
fn a_spare_may_be_deleted_at_any_time() {
    let disk = Disk::default();
    let mut log = Opened::on(&disk).unwrap();
    let spare = disk.names().unwrap().into_iter().find(|name| name.ends_with(".spare")).unwrap();
    disk.remove(&spare).unwrap();
    log.commit(&record(b"one")).unwrap();
    assert_eq!(Opened::on(&disk).unwrap().bytes().unwrap(), record(b"one"));
}
