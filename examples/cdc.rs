//! Change-data capture from a toy database, held back to what its standby has confirmed.
//!
//! Writers insert into 20 tables in long transactions. Meanwhile the tables are published one by
//! one, and the subscriber is killed again and again. At the end, every table must match.
//!
//! ```text
//! cargo run --release --features logical --example cdc -- [SEED]
//! ```

use std::collections::BTreeMap;
use std::error::Error;
use std::task::Waker;
use std::time::{Duration, Instant};

use fastrand::Rng;
use syncrep::logical::{Publication, Record, Subscriber, TableId, Xid};
use syncrep::replslot::{NewSlot, SlotStore};
use syncrep::sender::{Config, Output, Sender, Step};
use syncrep::{Kind, Level, Lsn, Positions, Standby, SyncRep};

type Result<T> = std::result::Result<T, Box<dyn Error>>;
/// Each table's rows. A row is the position of the record that inserted it.
type Tables = BTreeMap<TableId, Vec<u64>>;

const TABLES: u64 = 20;
/// Small, so that transactions spill.
const MEMORY_BUDGET: usize = 1024;

/// Record `n` of the WAL is the byte from position `n` to `n + 1`.
struct Database {
    wal: Vec<Record<'static>>,
    rows: Tables,
    rep: SyncRep,
    publication: Publication,
}

/// A transaction, and the rows of each of its open savepoints, outermost first.
#[derive(Default)]
struct Writer(Vec<(Xid, Vec<(TableId, u64)>)>);

impl Database {
    fn end(&self) -> Lsn {
        Lsn::new(self.wal.len() as u64)
    }

    fn append(&mut self, record: Record<'static>) {
        self.wal.push(record);
        self.publication.advance(self.end());
        self.rep.advance_wal_end(self.end());
    }

    fn work(&mut self, writer: &mut Writer, rng: &mut Rng) {
        let (next, depth) = (self.end().get(), writer.0.len());
        let roll = rng.u8(..100);
        if depth == 0 || (3..6).contains(&roll) {
            writer.0.push((Xid::new(next), Vec::new()));
            return self.append(Record::Silence);
        }
        let (xid, (innermost, rows)) = (writer.0[0].0, &mut writer.0[depth - 1]);
        let subtransaction = Some(*innermost).filter(|_| depth > 1);
        match roll {
            0..3 => self.commit(writer),
            6..9 if depth > 1 || roll == 6 => {
                writer.0.pop();
                let partly = subtransaction
                    .map(|subtransaction| Record::AbortSubtransaction { xid, subtransaction });
                self.append(partly.unwrap_or(Record::Abort { xid }));
            }
            _ => {
                let table = TableId::new(rng.u64(..TABLES));
                rows.push((table, next));
                self.append(Record::Change { xid, subtransaction, table, data: b"opaque" });
            }
        }
    }

    fn commit(&mut self, writer: &mut Writer) {
        let Some(&(xid, _)) = writer.0.first() else { return };
        for (table, row) in writer.0.drain(..).flat_map(|(_, rows)| rows) {
            self.rows.entry(table).or_default().push(row);
        }
        self.append(Record::Commit { xid });
    }
}

/// What survives the subscriber's death: its rows, stored together with their position.
#[derive(Default)]
struct Consumer {
    rows: Tables,
    applied: Lsn,
}

struct Worker {
    subscriber: Subscriber,
    sender: Sender,
}

impl Worker {
    fn start(database: &Database, slots: &SlotStore, consumer: &Consumer) -> Result<Self> {
        let (lease, from) = (slots.take_over("cdc", "worker")?, consumer.applied);
        let subscriber = Subscriber::open(lease, &database.publication, from, MEMORY_BUDGET)?;
        let config = Config::default().timeout(Duration::ZERO);
        let mut sender =
            Sender::new(&database.rep, Standby::new("cdc").kind(Kind::Logical), config)?;
        sender.resume(subscriber.position(), from, Instant::now())?;
        Ok(Self { subscriber, sender })
    }

    /// Decodes up to `most` records of confirmed WAL. Returns whether there was anything to do.
    fn stream(
        &mut self,
        database: &Database,
        consumer: &mut Consumer,
        most: usize,
    ) -> Result<bool> {
        match self.sender.poll(Instant::now(), Output::Ready, Waker::noop()) {
            Step::Send(wal) => {
                for offset in (wal.start.get()..wal.end.get()).take(most) {
                    self.decode(offset, database.wal[offset as usize], consumer)?;
                }
            }
            Step::Keepalive { position, .. } => consumer.applied = position,
            _ => return Ok(false),
        }
        self.subscriber.acknowledge(consumer.applied)?;
        Ok(true)
    }

    fn decode(&mut self, offset: u64, record: Record<'_>, consumer: &mut Consumer) -> Result<()> {
        let (start, end) = (Lsn::new(offset), Lsn::new(offset + 1));
        let goes_by_start = matches!(record, Record::Change { .. });
        let Some(mut transaction) =
            self.subscriber.push(if goes_by_start { start } else { end }, record)?
        else {
            self.sender.skipped(end);
            return Ok(());
        };
        while let Some(change) = transaction.next_change()? {
            consumer.rows.entry(change.table()).or_default().push(change.lsn().get());
        }
        consumer.applied = transaction.commit_lsn();
        self.sender.sent(end);
        Ok(())
    }

    /// With `dies`, it stops between storing a copy and recording that it did.
    fn copy_tables(
        &mut self,
        database: &Database,
        consumer: &mut Consumer,
        dies: bool,
    ) -> Result<()> {
        // A copy, too, must hold nothing that a failover could lose.
        if database.rep.is_confirmed(database.end(), Level::Flush) {
            for table in self.subscriber.tables_to_copy() {
                let copy = self.subscriber.begin_copy(table, database.end())?;
                consumer.rows.insert(table, database.rows.get(&table).cloned().unwrap_or_default());
                if dies {
                    break;
                }
                copy.finish()?;
            }
        }
        Ok(())
    }
}

/// Returns the rows that were replicated, and how often the subscriber was killed.
pub fn run(seed: u64) -> Result<(usize, usize)> {
    let (mut rng, directory) = (Rng::with_seed(seed), tempfile::tempdir()?);
    let rep = SyncRep::new("standby".parse()?, Lsn::ZERO, 4)?;
    let mut standby = rep.register(Standby::new("standby"))?;
    let mut database =
        Database { wal: Vec::new(), rows: Tables::new(), rep, publication: Publication::new() };
    let slots = SlotStore::open(&directory, Lsn::ZERO)?;
    let slot = NewSlot::logical("cdc", Lsn::ZERO, Lsn::ZERO);
    Subscriber::create(&slots.create(slot, "set-up")?, &database.publication, None)?;

    let (mut consumer, mut writers) = (Consumer::default(), [(); 4].map(|()| Writer::default()));
    let (mut worker, mut kills) = (Worker::start(&database, &slots, &consumer)?, 0);
    for table in (0..TABLES).map(TableId::new) {
        database.publication.add_table(table, database.end())?;
        for _ in 0..100 {
            match rng.u8(..100) {
                0 => {
                    worker.copy_tables(&database, &mut consumer, true)?;
                    // The successor starts while the spill and the lease are still there.
                    worker = Worker::start(&database, &slots, &consumer)?;
                    kills += 1;
                }
                1 => {
                    slots.sync()?;
                    database.publication.trim(slots.trim(database.end()));
                }
                2..10 => {
                    standby.reply(Positions::all(database.end()))?;
                    worker.copy_tables(&database, &mut consumer, false)?;
                }
                10..25 => _ = worker.stream(&database, &mut consumer, rng.usize(..100))?,
                _ => database.work(&mut writers[rng.usize(..4)], &mut rng),
            }
            assert!(database.rep.is_confirmed(consumer.applied, Level::Flush));
        }
    }

    writers.iter_mut().for_each(|writer| database.commit(writer));
    database.append(Record::Silence);
    standby.reply(Positions::all(database.end()))?;
    while worker.stream(&database, &mut consumer, usize::MAX)? {}
    worker.copy_tables(&database, &mut consumer, false)?;
    consumer.rows.retain(|_, rows| !rows.is_empty());
    if consumer.rows != database.rows {
        return Err(format!("with seed {seed}, the tables differ").into());
    }
    Ok((database.rows.values().map(Vec::len).sum(), kills))
}

fn main() -> Result<()> {
    let seed = std::env::args().nth(1).map_or(Ok(1), |seed| seed.parse())?;
    let (rows, kills) = run(seed)?;
    println!(
        "{TABLES} tables match: {rows} rows, each once, though the subscriber died {kills} times"
    );
    Ok(())
}
