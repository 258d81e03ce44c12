//! A subscriber in a process of its own, killed with SIGKILL while it copies tables.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;

use fastrand::Rng;

use super::*;

const TABLES: u64 = 30;
const RECORDS: u64 = 3000;
const FINISHED: u64 = u64::MAX;

/// A row is the position of the change that inserted it.
type Rows = BTreeMap<u64, Vec<u64>>;

/// The same in every process. Record `n` is at position `n + 1`.
struct Database {
    wal: Vec<Record<'static>>,
    /// Each row's commit, table and position.
    rows: Vec<(u64, u64, u64)>,
    publication: Publication,
    published: BTreeSet<u64>,
}

impl Database {
    fn new() -> Self {
        let (mut rng, mut open) = (Rng::with_seed(9), <[Vec<_>; 4]>::default());
        let (mut wal, mut rows) = (Vec::new(), Vec::new());
        let (publication, mut published) = (Publication::new(), BTreeSet::new());
        for lsn in 1..=RECORDS {
            let is_ending = lsn > RECORDS - 4;
            let (writer, table) = (&mut open[lsn as usize % 4], rng.u64(..TABLES));
            let xid = Xid::new(writer.first().map_or(lsn, |&(_, first)| first));
            wal.push(match rng.u8(..100) {
                roll if is_ending || roll < 15 => {
                    rows.extend(writer.drain(..).map(|(table, row)| (lsn, table, row)));
                    Record::Commit { xid }
                }
                15..20 if published.insert(table) => {
                    publication.add_table(TableId::new(table), Lsn::new(lsn)).unwrap();
                    Record::Silence
                }
                20..22 if published.remove(&table) => {
                    publication.remove_table(TableId::new(table), Lsn::new(lsn)).unwrap();
                    Record::Silence
                }
                _ => {
                    writer.push((table, lsn));
                    let table = TableId::new(table);
                    Record::Change { xid, subtransaction: None, table, data: &[7; 100] }
                }
            });
        }
        publication.advance(Lsn::MAX);
        Self { wal, rows, publication, published }
    }

    fn snapshot(&self, table: u64, lsn: u64) -> Vec<u64> {
        let rows = self.rows.iter().filter(|row| row.0 <= lsn && row.1 == table);
        rows.map(|row| row.2).collect()
    }
}

/// The consumer's file has a line for each step that it took. A copy takes many, so a death can
/// leave one half made. `apply` has a position and then pairs of a table and a row.
#[derive(Default)]
struct Consumer {
    rows: Rows,
    applied: u64,
    is_copying: bool,
}

impl Consumer {
    fn read(directory: &Path) -> Self {
        let (mut consumer, path) = (Self::default(), directory.join("consumer"));
        for line in fs::read_to_string(path).unwrap().lines().filter_map(|it| it.strip_suffix('.'))
        {
            let (step, numbers) = line.split_once(' ').unwrap();
            let numbers: Vec<u64> = numbers.split(' ').map(|it| it.parse().unwrap()).collect();
            match step {
                "empty" => _ = consumer.rows.insert(numbers[0], Vec::new()),
                "apply" => consumer.applied = numbers[0],
                _ => {}
            }
            for pair in numbers[1..].chunks(2) {
                consumer.rows.entry(pair[0]).or_default().push(pair[1]);
            }
            consumer.is_copying = matches!(step, "empty" | "copy");
        }
        consumer
    }
}

fn subscribe_until_killed(directory: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let (database, (store, lease)) = (Database::new(), slot(directory.join("slots")));
    let mut applied = Consumer::read(directory).applied;
    let mut file = File::options().append(true).open(directory.join("consumer"))?;
    let mut rng = Rng::with_seed(file.metadata()?.len());
    // The newline comes first, so that a line that was cut short stays apart from the next.
    let mut store_step = |step: String| file.write_all(format!("\n{step}.").as_bytes());

    let mut subscriber = Subscriber::open(lease, &database.publication, applied.into(), 1000)?;
    for lsn in subscriber.position().get().max(1)..=RECORDS {
        if let Some(mut transaction) =
            subscriber.push(lsn.into(), database.wal[lsn as usize - 1])?
        {
            let mut step = format!("apply {lsn}");
            while let Some(change) = transaction.next_change()? {
                step += &format!(" {} {}", change.table().get(), change.lsn().get());
            }
            store_step(step)?;
            applied = lsn;
        }
        subscriber.acknowledge(applied.into())?;
        match rng.u8(..200) {
            0 => subscriber.copy_again(TableId::new(rng.u64(..TABLES)))?,
            1..4 => store.sync()?,
            _ => {}
        }
        for table in subscriber.tables_to_copy() {
            let (id, snapshot) = (table.get(), RECORDS.min(lsn.max(applied) + rng.u64(..50)));
            let copy = subscriber.begin_copy(table, snapshot.into())?;
            store_step(format!("empty {id}"))?;
            child::say(id);
            for row in database.snapshot(id, snapshot) {
                store_step(format!("copy 0 {id} {row}"))?;
            }
            copy.finish()?;
            store_step(format!("finished {id}"))?;
        }
    }
    loop {
        child::say(FINISHED);
    }
}

#[test]
fn after_many_deaths_in_mid_copy_every_table_matches() {
    if let Some(directory) = child::directory() {
        subscribe_until_killed(&directory).unwrap();
    }
    let (mut rng, database) = (Rng::with_seed(15), Database::new());
    assert!(database.published.len() > 15);
    // Where a death lands is up to the scheduler, so this goes on until enough were in mid-copy.
    let mut deaths_in_mid_copy = 0;
    while deaths_in_mid_copy < 30 {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        fs::write(directory.join("consumer"), "").unwrap();
        Subscriber::create(&slot(directory.join("slots")).1, &database.publication, None).unwrap();
        while !child::kill_after(rng.usize(1..=3), directory, &mut rng).contains(&FINISHED) {
            deaths_in_mid_copy += usize::from(Consumer::read(directory).is_copying);
        }
        let rows = Consumer::read(directory).rows;
        for &table in &database.published {
            assert_eq!(rows[&table], database.snapshot(table, RECORDS), "table {table}");
        }
    }
}
