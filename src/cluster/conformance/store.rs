//! The promises of a store.

use std::io;

use super::{Broken, Promise, noise, overlapping};
use crate::cluster::failover::Store;

const STARTS_EMPTY: Promise = Promise("a store that has never been written has no value");
const KEEPS_BYTES: Promise =
    Promise("a load gives exactly the bytes of the last swap that succeeded");
const SWAPS: Promise = Promise("a swap that expects the current value succeeds");
const COMPARES: Promise = Promise("a swap that expects anything else fails, and changes nothing");
const IS_SHARED: Promise = Promise("every client sees a swap as soon as it has returned");
const IS_ATOMIC: Promise = Promise("of the swaps that race from one value, exactly one succeeds");
const IS_DURABLE: Promise = Promise("a value outlives its clients");

/// A record with hundreds of nodes is this large.
const RECORD_BYTES: usize = 64 * 1024;
const RACERS: usize = 4;
const RACES: u64 = 25;

/// Checks a store for the cluster record. Each call of `connect` must return a new client of the same value
/// (the same key or file), which must never have been written.
///
/// Racing swaps are polled in turn, on one thread. So the check can find a race only at a point where a
/// swap's future returns `Pending`.
///
/// # Errors
///
/// The first promise that is found broken.
pub async fn check_store<S: Store>(
    mut connect: impl AsyncFnMut() -> io::Result<S>,
) -> Result<(), Broken> {
    let mut clients = Vec::new();
    for _ in 0..RACERS {
        clients.push(STARTS_EMPTY.call(connect().await)?);
    }
    let value = check_clients(&Vec::from_iter(&clients), RECORD_BYTES).await?;
    drop(clients);
    require_value(IS_DURABLE, &IS_DURABLE.call(connect().await)?, Some(&value)).await
}

/// Returns the value that it leaves.
pub(super) async fn check_clients(
    clients: &[&impl Store],
    most_bytes: usize,
) -> Result<Vec<u8>, Broken> {
    let (first, mut current) = (clients[0], None::<Vec<u8>>);
    for client in clients {
        require_value(STARTS_EMPTY, *client, None).await?;
    }
    // What a store of text, or of C strings, would change. A shorter value follows a longer one.
    let values =
        [b"first".into(), b" \0\xff\xfe\r\n'\"\\ \n".into(), noise(0, most_bytes), noise(1, 100)];
    for (writer, value) in clients.iter().cycle().zip(values) {
        check_refusals(first, current.as_deref()).await?;
        let is_swapped = SWAPS.call(writer.compare_and_swap(current.as_deref(), &value).await)?;
        SWAPS
            .require(is_swapped, || format!("It failed, with a value of {} bytes.", value.len()))?;
        require_value(KEEPS_BYTES, *writer, Some(&value)).await?;
        for reader in clients {
            require_value(IS_SHARED, *reader, Some(&value)).await?;
        }
        current = Some(value);
    }

    for race in 0..RACES {
        let values: [_; RACERS] = std::array::from_fn(|racer| noise(race << 8 | racer as u64, 40));
        let racers = clients.iter().cycle().zip(&values);
        let outcomes =
            overlapping(racers.map(|(racer, new)| racer.compare_and_swap(current.as_deref(), new)))
                .await;
        let outcomes: Vec<bool> = IS_ATOMIC.call(outcomes.into_iter().collect())?;
        let mut winners =
            Vec::from_iter(values.into_iter().zip(outcomes).filter(|(_, has_won)| *has_won));
        IS_ATOMIC.require(winners.len() == 1, || format!("{} of {RACERS} did.", winners.len()))?;
        current = winners.pop().map(|(value, _)| value);
        require_value(IS_ATOMIC, first, current.as_deref()).await?;
    }
    Ok(current.unwrap_or_default())
}

async fn check_refusals(store: &impl Store, current: Option<&[u8]>) -> Result<(), Broken> {
    let mut others = vec![Some(b"other".to_vec()), Some(Vec::new())];
    if let Some((&last, start)) = current.and_then(<[u8]>::split_last) {
        let changed =
            [start.to_vec(), [start, &[last ^ 0x20]].concat(), [start, &[last, b' ']].concat()];
        others.extend(changed.map(Some).into_iter().chain([None]));
    }
    for other in others {
        let is_swapped = COMPARES.call(store.compare_and_swap(other.as_deref(), b"wrong").await)?;
        COMPARES.require(!is_swapped, || {
            format!(
                "It had {}, and swapped for one who expected {}.",
                describe(current),
                describe(other.as_deref())
            )
        })?;
        require_value(COMPARES, store, current).await?;
    }
    Ok(())
}

pub(super) async fn require_value(
    promise: Promise,
    store: &impl Store,
    expected: Option<&[u8]>,
) -> Result<(), Broken> {
    let found = promise.call(store.load().await)?;
    promise.require(found.as_deref() == expected, || {
        format!("It should have {}, and has {}.", describe(expected), describe(found.as_deref()))
    })
}

fn describe(value: Option<&[u8]>) -> String {
    let start = |bytes: &[u8]| bytes[..bytes.len().min(16)].escape_ascii().to_string();
    value.map_or("no value".into(), |bytes| {
        format!("{} bytes that start with \"{}\"", bytes.len(), start(bytes))
    })
}
