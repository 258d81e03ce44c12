//! Finds out whether a bucket honours conditions. Some servers ignore them, and some do not check them
//! atomically with the write. On either kind of server, two failovers could both believe that they had
//! raised the term.

use std::hash::{BuildHasher, RandomState};
use std::io;

use futures_util::future::join_all;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};

use crate::conditional::{get, put_if};

const OBJECTS: u64 = 4;
const RACERS: usize = 6;

pub(crate) async fn run(bucket: &dyn ObjectStore, record: &Path) -> io::Result<()> {
    let probe = async |number: u64| {
        let name = format!("{record}.probe-{:016x}", RandomState::new().hash_one(number));
        let path = Path::parse(name).map_err(io::Error::other)?;
        let outcome = try_conditions(bucket, &path).await;
        // One that is left behind does no harm.
        let _ = bucket.delete(&path).await;
        outcome
    };
    join_all((0..OBJECTS).map(probe)).await.into_iter().collect()
}

async fn try_conditions(bucket: &dyn ObjectStore, path: &Path) -> io::Result<()> {
    let refused = |why| {
        io::Error::new(
            io::ErrorKind::Unsupported,
            format!("{bucket} cannot hold a cluster record: {why}"),
        )
    };
    let mut version = None;
    for change in ["create", "update"] {
        // An ETag may be a hash of the body, so no two of these are alike.
        let values =
            Vec::from_iter((0..RACERS).map(|racer| format!("{change} {racer}").into_bytes()));
        let outcomes =
            join_all(values.iter().map(|value| put_if(bucket, path, version.clone(), value))).await;
        let winners = outcomes
            .into_iter()
            .collect::<io::Result<Vec<_>>>()?
            .into_iter()
            .filter(|&it| it)
            .count();
        if put_if(bucket, path, version, b"late").await? {
            return Err(refused(format!(
                "it ignores the condition of a write that should {change} an object"
            )));
        } else if winners > 1 {
            return Err(refused(format!(
                "{winners} of the writes that raced to {change} an object have won"
            )));
        }
        let written = get(bucket, path).await?.filter(|(value, _)| values.contains(value));
        version = Some(
            written.ok_or_else(|| refused("a read does not give what was just written".into()))?.1,
        );
    }
    Ok(())
}
