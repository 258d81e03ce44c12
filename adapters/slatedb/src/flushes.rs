//! Tells the log which writes SlateDB's tables have, so that every node can let go of them.

use std::time::Duration;

use slatedb::DbStatus;
use slatedb::admin::Admin;
use tokio::sync::watch;

use crate::record::Record;
use crate::writer::Writer;

const LOOK_AGAIN: Duration = Duration::from_millis(250);

/// Runs until `writer` is closed. The log has been told of `announced` already.
pub async fn announce(
    writer: Writer,
    mut db: watch::Receiver<DbStatus>,
    admin: Admin,
    mut announced: u64,
) {
    let follow = async {
        while db.wait_for(|it| it.current_manifest.last_l0_seq() > announced).await.is_ok() {
            // The database shows a manifest before it has written it, and may then be fenced or crash. So only the
            // store's word counts.
            match admin.read_manifest(None).await.ok().flatten().map(|it| it.last_l0_seq()) {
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
