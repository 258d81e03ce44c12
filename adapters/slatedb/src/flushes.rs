//! Tells the log which writes SlateDB's tables have, so that every node can let go of them.

use std::time::Duration;

use slatedb::DbStatus;
use tokio::sync::watch;

use crate::database::Database;
use crate::record::Record;
use crate::writer::Writer;

const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Runs until `writer` is closed. The log has been told of `announced` already.
pub async fn announce(
    writer: Writer,
    mut db: watch::Receiver<DbStatus>,
    stored: Database,
    mut announced: u64,
) {
    let follow = async {
        while db.wait_for(|it| it.current_manifest.last_l0_seq() > announced).await.is_ok() {
            // The database shows a manifest before it has written it, and may then be fenced or crash. So only the
            // store's word counts, and only about our own epoch: a foreign writer reuses our sequence numbers.
            let manifest = stored.manifest().await.ok().flatten();
            match manifest
                .filter(|it| it.writer_epoch() == writer.epoch())
                .map(|it| it.last_l0_seq())
            {
                Some(seq) if seq > announced => {
                    let Ok(_) = writer.leader().submit(&Record::Flushed { seq }.encode()).await
                    else {
                        return;
                    };
                    announced = seq;
                }
                _ => tokio::time::sleep(LOOK_AGAIN).await,
            }
        }
    };
    tokio::select! {
        () = follow => {}
        () = writer.closed() => {}
    }
}
