//! The promises of a log that can be trimmed.

use std::ops::Range;

use super::log::LogOnTrial;
use super::{Broken, Promise};
use crate::cluster::file_log::TrimmableLog;
use crate::cluster::log::Log;
use crate::lsn::Lsn;

const SPLITS: Promise = Promise("the first record is found once it is all there, and not before");
const TRIMS: Promise =
    Promise("a trim keeps all from its position on, and the log then starts where a record does");
const RESTARTS: Promise = Promise("a restart durably leaves an empty log at its position");

/// Checks what a [`TrimmableLog`] adds, on a log that is empty at first. It writes some 5 MB, and calls
/// [`LogOnTrial::cut_power`] after each trim and restart. Also run [`check_log`](super::check_log), on a
/// separate empty log.
///
/// # Errors
///
/// The first promise that is found broken.
pub async fn check_trimming<T>(mut on_trial: T) -> Result<(), Broken>
where
    T: LogOnTrial<Log: TrimmableLog>,
{
    let record = on_trial.record(&"abc".repeat(7000));
    let end_of_first =
        |wal: &[u8]| SPLITS.call(T::Log::first_record(wal)).map(|it| it.map(|it| it.end));
    let found = [end_of_first(&record[..record.len() - 1])?, end_of_first(&record.repeat(2))?];
    SPLITS
        .require(found == [None, Some(record.len())], || format!("It gives the ends {found:?}."))?;

    let (mut log, bytes) = (TRIMS.call(on_trial.open().await)?, record.len() as u64);
    // Beyond the end, inside the log, and before its start.
    for start in [0, 1_000_003, 1_000_003 + 40 * bytes, 17] {
        if start > 0 {
            RESTARTS.call(log.restart(Lsn::new(start)).await)?;
            log = reopen(RESTARTS, &mut on_trial, log).await?;
            let found = bounds(RESTARTS, &log).await?;
            RESTARTS
                .require(found == (start..start), || format!("It has {found:?}, not {start}."))?;
        }
        for index in 0..60 {
            TRIMS.call(log.append(Lsn::new(start + index * bytes), &record).await)?;
            TRIMS.call(log.sync().await)?;
        }
        for position in [start + 10 * bytes, start + 25 * bytes + 5] {
            TRIMS.call(log.trim(Lsn::new(position)).await)?;
            log = reopen(TRIMS, &mut on_trial, log).await?;
            let found = bounds(TRIMS, &log).await?;
            let is_right = (start..=position).contains(&found.start)
                && (found.start - start) % bytes == 0
                && found.end == start + 60 * bytes;
            TRIMS.require(is_right, || format!("After a trim to {position}, it has {found:?}."))?;
            let mut kept = vec![0; (found.end - found.start) as usize];
            TRIMS.call(log.read(Lsn::new(found.start), &mut kept).await)?;
            TRIMS.require(kept.chunks(record.len()).all(|it| it == record), || {
                "Its bytes differ.".into()
            })?;
        }
    }
    Ok(())
}

async fn reopen<T: LogOnTrial>(
    promise: Promise,
    on_trial: &mut T,
    log: T::Log,
) -> Result<T::Log, Broken> {
    on_trial.cut_power();
    drop(log);
    promise.call(on_trial.open().await)
}

async fn bounds(promise: Promise, log: &impl Log) -> Result<Range<u64>, Broken> {
    let start = promise.call(log.start().await)?;
    Ok(start.get()..promise.call(log.end_of_records(Lsn::ZERO).await)?.get())
}
