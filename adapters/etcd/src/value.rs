//! How a value of any size lies in etcd. docs/formats.md gives the layout.
//!
//! The key holds a small value as it is. For a large one it names the parts, which are written first. One
//! transaction then changes the key, if it is still at the revision that was read, and deletes all other
//! parts. So a writer's parts are deleted only when the key changes, and that writer's own transaction then
//! fails too.

use std::hash::{BuildHasher, RandomState};
use std::io;

use etcd_client::{Compare, CompareOp, DeleteOptions, Error, GetOptions, KvClient, Txn, TxnOp};

const PART_BYTES: usize = 1 << 20;
const MAGIC: &[u8] = b"SYNCPART";
const VERSION: &[u8] = &1_u32.to_be_bytes();

pub(crate) struct Found {
    pub(crate) value: Option<Vec<u8>>,
    /// Zero for a key that does not exist, as in etcd's own comparisons.
    revision: i64,
}

/// The keys of all parts are in this range, since `0` follows `/`.
fn all_parts(key: &str) -> (String, String) {
    (format!("{key}/parts/"), format!("{key}/parts0"))
}

fn own_parts(key: &str, id: u64) -> (String, String) {
    (format!("{key}/parts/{id:016x}/"), format!("{key}/parts/{id:016x}0"))
}

pub(crate) async fn read(mut client: KvClient, key: &str) -> Result<Found, Error> {
    let answer = client.get(key, None).await?;
    let Some(head) = answer.kvs().first() else {
        return Ok(Found { value: None, revision: 0 });
    };
    let revision = head.mod_revision();
    let Some(manifest) = head.value().strip_prefix(MAGIC) else {
        return Ok(Found { value: Some(head.value().into()), revision });
    };
    let invalid = |why: &str| {
        Error::IoError(io::Error::new(io::ErrorKind::InvalidData, format!("{key:?} {why}")))
    };
    let id = manifest.strip_prefix(VERSION).and_then(|id| id.try_into().ok());
    let (start, end) =
        own_parts(key, u64::from_be_bytes(id.ok_or_else(|| invalid("needs a later release"))?));
    let now = answer.header().map_or(revision, |header| header.revision());
    let parts =
        client.get(start, Some(GetOptions::new().with_range(end).with_revision(now))).await?;
    let value = Vec::from_iter(parts.kvs().iter().map(|part| part.value())).concat();
    Ok(Found { value: Some(value), revision })
}

/// Returns whether the key was still as it was `found`.
pub(crate) async fn replace(
    mut client: KvClient,
    key: &str,
    found: &Found,
    new: &[u8],
) -> Result<bool, Error> {
    let delete = |start, end| TxnOp::delete(start, Some(DeleteOptions::new().with_range(end)));
    let (first, last) = all_parts(key);
    let changes = if new.len() > PART_BYTES || new.starts_with(MAGIC) {
        let id = RandomState::new().hash_one(key);
        let (start, end) = own_parts(key, id);
        for (number, part) in new.chunks(PART_BYTES).enumerate() {
            client.put(format!("{start}{number:04}"), part, None).await?;
        }
        let manifest = [MAGIC, VERSION, &id.to_be_bytes()].concat();
        vec![TxnOp::put(key, manifest, None), delete(first, start), delete(end, last)]
    } else {
        vec![TxnOp::put(key, new, None), delete(first, last)]
    };
    let is_unchanged = Compare::mod_revision(key, CompareOp::Equal, found.revision);
    Ok(client.txn(Txn::new().when([is_unchanged]).and_then(changes)).await?.succeeded())
}
