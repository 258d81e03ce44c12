//! What the log holds. docs/formats.md gives the layout.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use slatedb::{BlockTransformer, RowEntry, ValueDeletable};

const VERSION: u8 = 1;

const VALUE: u8 = 0;
const MERGE: u8 = 1;
const TOMBSTONE: u8 = 2;
const HAS_CREATE_TS: u8 = 4;
const HAS_EXPIRE_TS: u8 = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// The log belongs to a database from here on.
    Bound(Binding),
    /// The primary is about to claim this writer epoch. Batches of earlier epochs no longer count.
    Opening {
        epoch: u64,
    },
    Batch {
        epoch: u64,
        batch: Batch,
    },
    /// A manifest in the object store has every batch up to this one in its tables.
    Flushed {
        seq: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    /// A random id, which the database keeps too.
    pub log: u64,
    /// The last file of SlateDB's own WAL when the database was adopted.
    pub own_wal_id: u64,
    /// A copy of the database has the same id, at another path.
    pub path: Vec<u8>,
}

/// One write of SlateDB's. All its rows have one sequence number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Batch {
    pub seq: u64,
    /// By SlateDB's clock, in milliseconds.
    pub time: i64,
    is_transformed: bool,
    rows: Bytes,
}

pub type Transformer = Option<Arc<dyn BlockTransformer>>;

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let (tag, numbers, rows): (_, &[u64], &[u8]) = match self {
            Self::Opening { epoch } => (b'O', &[*epoch], &[]),
            Self::Bound(Binding { log, own_wal_id, path }) => (b'D', &[*log, *own_wal_id], path),
            Self::Batch { epoch, batch: Batch { seq, time, is_transformed, rows } } => {
                (if *is_transformed { b'T' } else { b'B' }, &[*epoch, *seq, *time as u64], rows)
            }
            Self::Flushed { seq } => (b'F', &[*seq], &[]),
        };
        let mut bytes = Vec::with_capacity(2 + size_of_val(numbers) + rows.len());
        bytes.extend([VERSION, tag]);
        numbers.iter().for_each(|&number| bytes.put_u64(number));
        bytes.extend_from_slice(rows);
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> io::Result<Self> {
        match (bytes.try_get_u8()?, bytes.try_get_u8()?) {
            (VERSION, b'O') => Ok(Self::Opening { epoch: bytes.try_get_u64()? }),
            (VERSION, b'F') => Ok(Self::Flushed { seq: bytes.try_get_u64()? }),
            (VERSION, b'D') => Ok(Self::Bound(Binding {
                log: bytes.try_get_u64()?,
                own_wal_id: bytes.try_get_u64()?,
                path: bytes.into(),
            })),
            (VERSION, tag @ (b'B' | b'T')) => {
                let (epoch, seq, time) =
                    (bytes.try_get_u64()?, bytes.try_get_u64()?, bytes.try_get_i64()?);
                let (is_transformed, rows) = (tag == b'T', Bytes::copy_from_slice(bytes));
                Ok(Self::Batch { epoch, batch: Batch { seq, time, is_transformed, rows } })
            }
            _ => Err(invalid("it is of a later release of syncrep-slatedb, or of another program")),
        }
    }
}

impl Batch {
    /// `None` if there are no rows.
    pub fn new(rows: &[RowEntry]) -> Option<Self> {
        let mut bytes = Vec::new();
        for RowEntry { key, value, create_ts, expire_ts, .. } in rows {
            let (kind, value) = match value {
                ValueDeletable::Value(value) => (VALUE, Some(value)),
                ValueDeletable::Merge(operand) => (MERGE, Some(operand)),
                ValueDeletable::Tombstone => (TOMBSTONE, None),
            };
            bytes.put_u8(
                kind | create_ts.map_or(0, |_| HAS_CREATE_TS)
                    | expire_ts.map_or(0, |_| HAS_EXPIRE_TS),
            );
            create_ts.iter().chain(expire_ts).for_each(|&time| bytes.put_i64(time));
            for part in [key].into_iter().chain(value) {
                // The log refuses a record that has a longer part.
                bytes.put_u32(part.len() as u32);
                bytes.put_slice(part);
            }
        }
        let time = rows.iter().filter_map(|row| row.create_ts).max().unwrap_or_default();
        Some(Self { seq: rows.first()?.seq, time, is_transformed: false, rows: bytes.into() })
    }

    pub async fn transformed(self, transformer: &Transformer) -> Result<Self, slatedb::Error> {
        let Some(transformer) = transformer else { return Ok(self) };
        Ok(Self { rows: transformer.encode(self.rows).await?, is_transformed: true, ..self })
    }

    pub fn bytes(&self) -> usize {
        self.rows.len()
    }

    /// They share the batch's memory.
    pub async fn rows(&self, transformer: &Transformer) -> io::Result<Vec<RowEntry>> {
        let (mut bytes, mut rows) = (self.rows.clone(), Vec::new());
        if self.is_transformed {
            let lacking =
                || invalid("the log was written with a block transformer, and this node has none");
            bytes = transformer
                .as_ref()
                .ok_or_else(lacking)?
                .decode(bytes)
                .await
                .map_err(io::Error::other)?;
        }
        while let Ok(flags) = bytes.try_get_u8() {
            let mut time = |flag: u8| (flags & flag != 0).then(|| bytes.try_get_i64()).transpose();
            let (create_ts, expire_ts) = (time(HAS_CREATE_TS)?, time(HAS_EXPIRE_TS)?);
            let key = take_part(&mut bytes)?;
            let value = match flags & !(HAS_CREATE_TS | HAS_EXPIRE_TS) {
                VALUE => ValueDeletable::Value(take_part(&mut bytes)?),
                MERGE => ValueDeletable::Merge(take_part(&mut bytes)?),
                TOMBSTONE => ValueDeletable::Tombstone,
                _ => return Err(invalid("a row is of an unknown kind")),
            };
            rows.push(RowEntry { key, value, seq: self.seq, create_ts, expire_ts });
        }
        Ok(rows)
    }
}

fn take_part(bytes: &mut Bytes) -> io::Result<Bytes> {
    let length = bytes.try_get_u32()? as usize;
    (length <= bytes.len())
        .then(|| bytes.split_to(length))
        .ok_or_else(|| invalid("a row is cut short"))
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}
