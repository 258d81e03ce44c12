//! The writer and the catalog, on a file system that fails at every step in turn.

mod power;

use fastrand::Rng;

use self::power::{Disk, Failure};
use super::files::Directory;
use super::*;

fn record(payload: &[u8]) -> Vec<u8> {
    [&[0xF5, 0x52], &(payload.len() as u32).to_be_bytes()[..], payload].concat()
}

/// The synchronous part of a [`FileLog`]. Spares are filled at once.
struct Opened(Writer, Mutex<Batch>);

impl Opened {
    fn on(disk: &Disk) -> io::Result<Self> {
        let locked = LockedDirectory { directory: Arc::new(disk.clone()), _lock: None };
        let writer = Writer::open(locked, Box::new(|job| job()))?;
        let unwritten = Mutex::new(Batch::new(writer.end()));
        Ok(Self(writer, unwritten))
    }

    fn commit(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1.lock().push(bytes);
        self.0.flush(&self.1)
    }

    fn bytes(&self) -> io::Result<Vec<u8>> {
        self.0.catalog().read(0, self.0.end() as usize)
    }
}

/// What the log may be, once the step under way has been cut short: all of `least`, and no more than
/// a prefix of `most`.
#[derive(Default)]
struct Allowed {
    least: Vec<u8>,
    most: Vec<u8>,
}

/// Appends, truncates and opens again. The log ends in mid-record half of the time.
fn work(disk: &Disk, rng: &mut Rng, allowed: &mut Allowed) -> io::Result<()> {
    let mut log = Opened::on(disk)?;
    allowed.least = log.bytes()?;
    // The log, and the rest of its last record.
    let mut stream = allowed.least.clone();
    for _ in 0..12 {
        let end = allowed.least.len();
        match rng.u8(..8) {
            0 => log = Opened::on(disk)?,
            1 => {
                allowed.least.truncate(rng.usize(..=end));
                log.0.truncate(allowed.least.len() as u64)?;
                log.1 = Mutex::new(Batch::new(log.0.end()));
                stream.clone_from(&allowed.least);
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
    let bytes = log.bytes().unwrap_or_else(|error| panic!("{case}: {error}"));
    assert!(bytes.starts_with(&allowed.least), "{case}: synced bytes are lost");
    assert!(allowed.most.starts_with(&bytes), "{case}: it has bytes that it should not");
    assert_eq!(log.0.end_of_records(), end_of_records(&bytes) as u64, "{case}");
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
        let found = Opened::on(&disk).unwrap().bytes().unwrap();
        check(&disk.after_power_cut(rng), &Allowed { least: found.clone(), most: found }, case);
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

#[test]
fn a_flipped_bit_is_an_error_unless_it_is_in_the_last_batch() {
    let (disk, mut bytes) = (Disk::default(), Vec::new());
    for _ in 0..3 {
        let mut log = Opened::on(&disk).unwrap();
        for payload in ["one", "two", "three"].map(|text| record(text.as_bytes())) {
            log.commit(&payload).unwrap();
            bytes.extend(payload);
        }
    }
    let files = disk.segments();
    // A header, three frames, and their records.
    let (used, last_batch) = (48 + 3 * 20 + 29, 20 + 11);
    for (index, name) in files.iter().enumerate() {
        for offset in 0..used {
            let outcome =
                Opened::on(&disk.with_flipped_bit(name, offset)).and_then(|log| log.bytes());
            if index == files.len() - 1 && offset >= used - last_batch {
                assert_eq!(outcome.unwrap(), bytes[..bytes.len() - 11]);
            } else {
                let error = outcome.unwrap_err();
                assert!(
                    error.kind() == ErrorKind::InvalidData && error.to_string().contains(name),
                    "{error}"
                );
            }
        }
    }
    assert_eq!(files.len(), 3);
}

#[test]
fn a_record_that_holds_a_copy_of_the_log_is_not_taken_for_frames() {
    let disk = Disk::default();
    let mut log = Opened::on(&disk).unwrap();
    (0..20).for_each(|_| log.commit(&record(b"one")).unwrap());
    let (name, synced) = (&disk.segments()[0], log.bytes().unwrap());
    let mut log = Opened::on(&disk).unwrap();
    log.commit(&record(&disk.contents(name))).unwrap();
    let torn = disk.with_flipped_bit(&disk.segments()[1], 48);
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
