//! What a step of logical decoding costs among 10,000 tables or transactions, beside 1,000.

use std::error::Error;
use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use syncrep::Lsn;
use syncrep::logical::{Publication, Record, Subscriber, TableId, Xid};
use syncrep::replslot::{NewSlot, SlotStore};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A subscriber that lacks `tables` tables.
fn subscribe(directory: &Path, tables: u64) -> Result<Subscriber> {
    let publication = Publication::new();
    (0..tables).try_for_each(|table| publication.add_table(TableId::new(table), Lsn::ZERO))?;
    publication.advance(Lsn::MAX);
    let slot = NewSlot::logical("bench", Lsn::ZERO, Lsn::ZERO);
    let lease = SlotStore::open(directory, Lsn::ZERO)?.create(slot, "bench")?;
    Subscriber::create(&lease, &publication, None)?;
    Ok(Subscriber::open(lease, &publication, Lsn::ZERO, 64 * 1024)?)
}

fn copy_all(subscriber: &mut Subscriber) -> Result<()> {
    for table in subscriber.tables_to_copy() {
        subscriber.begin_copy(table, Lsn::ZERO)?.finish()?;
    }
    Ok(())
}

fn change(xid: u64, table: u64) -> Record<'static> {
    let (xid, table) = (Xid::new(xid), TableId::new(table));
    Record::Change { xid, subtransaction: None, table, data: &[7; 32] }
}

/// The mean time of a short transaction, with all that a host does after each.
fn stream(subscriber: &mut Subscriber, tables: u64) -> Result<Duration> {
    const COMMITS: u32 = 10_000;
    let (first, start) = (subscriber.position().get() + 1, Instant::now());
    for lsn in (first..).step_by(2).take(COMMITS as usize) {
        subscriber.push(Lsn::new(lsn), change(lsn, lsn / 2 % tables))?;
        let commit = subscriber.push(Lsn::new(lsn + 1), Record::Commit { xid: Xid::new(lsn) })?;
        black_box(commit.ok_or("no transaction")?.next_change()?.ok_or("no change")?);
        subscriber.acknowledge(Lsn::new(lsn + 1))?;
        black_box(subscriber.tables_to_copy());
    }
    Ok(start.elapsed() / COMMITS)
}

fn copying(directory: &Path, tables: u64) -> Result<Duration> {
    let (mut subscriber, start) = (subscribe(directory, tables)?, Instant::now());
    copy_all(&mut subscriber)?;
    Ok(start.elapsed() / tables as u32)
}

fn among_tables(directory: &Path, tables: u64) -> Result<Duration> {
    let mut subscriber = subscribe(directory, tables)?;
    copy_all(&mut subscriber)?;
    stream(&mut subscriber, tables)
}

fn among_transactions(directory: &Path, open: u64) -> Result<Duration> {
    let mut subscriber = subscribe(directory, 1)?;
    copy_all(&mut subscriber)?;
    (0..open).try_for_each(|n| subscriber.push(Lsn::new(n), change(n, 0)).map(drop))?;
    stream(&mut subscriber, 1)
}

fn main() -> Result<()> {
    type Case = fn(&Path, u64) -> Result<Duration>;
    let cases: [(&str, Case); 3] = [
        ("recording a table's copy", copying),
        ("a commit, among tables", among_tables),
        ("a commit, among open transactions", among_transactions),
    ];
    for (name, case) in cases {
        let mut times = [[Duration::ZERO; 3]; 2];
        for round in 0..3 {
            for (times, size) in times.iter_mut().zip([1000, 10_000]) {
                times[round] = case(tempfile::tempdir()?.path(), size)?;
            }
        }
        times.iter_mut().for_each(|rounds| rounds.sort());
        let [few, many] = times.map(|rounds| rounds[1]);
        let ratio = many.div_duration_f64(few);
        println!("{name:34} {few:>8.1?} of 1,000 {many:>8.1?} of 10,000: {ratio:.1} times");
    }
    Ok(())
}
