//! An operator's mistakes: the wrong database, and writers that do not use the log.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use slatedb::Db;
use slatedb::config::{CheckpointOptions, CheckpointScope};
use slatedb::object_store::{ObjectStore, ObjectStoreExt, memory::InMemory};
use syncrep_slatedb::{Error, Wal};

use crate::cluster::*;

async fn delete_all(tables: &dyn ObjectStore, prefix: &str) {
    let files = tables.list(Some(&prefix.into())).map_ok(|file| file.location).boxed();
    tables.delete_stream(files).try_collect::<Vec<_>>().await.unwrap();
}

async fn checkpoint(db: &Db) {
    db.create_checkpoint(CheckpointScope::All, &CheckpointOptions::default()).await.unwrap();
}

#[tokio::test]
async fn another_path_is_refused_whether_or_not_it_has_a_database() {
    let cluster = Cluster::new(ANY_1).await;
    let (others, _directory) = start_all(ANY_1, |it| it).await;
    let theirs = others[0].0.lead("db", cluster.tables.clone(), |it| it).await;
    assert!(matches!(theirs, Err(Error::WrongDatabase { .. })));
    let theirs = others[0].0.lead("theirs", cluster.tables.clone(), |it| it).await.unwrap();
    put(&theirs, "k", "theirs").await;
    flush(&theirs).await;

    put(&cluster.db, "k", "ours").await;
    cluster.nodes[0].0.node().hand_over("b").await.unwrap();
    for file in cluster.tables.list(Some(&"db".into())).collect::<Vec<_>>().await {
        let from = file.unwrap().location;
        cluster.tables.copy(&from, &from.as_ref().replacen("db", "copy", 1).into()).await.unwrap();
    }
    for path in ["theirs", "typo", "copy"] {
        let opened = cluster.nodes[1].0.lead(path, cluster.tables.clone(), |it| it).await;
        assert!(matches!(opened, Err(Error::WrongDatabase { .. })));
    }
    assert_eq!(get(&cluster.lead(1).await.unwrap(), "k").await.unwrap(), "ours");
    put(&theirs, "k", "still theirs").await;
}

#[tokio::test]
async fn tables_that_have_gone_back_are_refused() {
    let cluster = Cluster::new(ANY_1).await;
    put(&cluster.db, "k", "v").await;
    flush(&cluster.db).await;
    until(async || cluster.nodes[0].0.unflushed_bytes().await.unwrap() == 0).await;
    delete_all(&*cluster.tables, "db/manifest").await;
    assert!(matches!(cluster.lead(0).await, Err(Error::DatabaseBehind { has: 0, trimmed: 1, .. })));
}

#[tokio::test]
async fn a_plain_writer_that_has_written_nothing_is_fenced_and_does_no_harm() {
    let cluster = Cluster::new(ANY_1).await;
    put(&cluster.db, "flushed", "v").await;
    // The database closes before the log is told of its last flush.
    cluster.tables.config_mut(|it| it.wait_put_per_call = std::time::Duration::from_millis(20));
    cluster.db.close().await.unwrap();
    for _ in 0..3 {
        Db::open("db", cluster.tables.clone()).await.unwrap().close().await.unwrap();
    }
    let plain = Db::open("db", cluster.tables.clone()).await.unwrap();
    let db = cluster.lead(0).await.unwrap();
    assert!(async { plain.put("plain", "v").await?.await_durable().await }.await.is_err());
    checkpoint(&db).await;
    put(&db, "logged", "v").await;

    let db = cluster.lead(0).await.unwrap();
    assert!(get(&db, "flushed").await.is_some() && get(&db, "logged").await.is_some());
}

#[tokio::test]
async fn a_plain_writer_that_has_written_is_noticed() {
    let cluster = Cluster::new(ANY_1).await;
    put(&cluster.db, "k", "v").await;
    // An opening that is given up announces the very epoch that the plain writer then claims.
    cluster.tables.config_mut(|it| it.wait_put_per_call = std::time::Duration::MAX);
    tokio::select! {
        _ = cluster.lead(0) => unreachable!("the store hangs"),
        () = until(async || cluster.db.status().close_reason.is_some()) => {}
    }
    cluster.tables.config_mut(|it| it.wait_put_per_call = std::time::Duration::ZERO);
    // Its write takes the sequence number of ours.
    let plain = Db::open("db", cluster.tables.clone()).await.unwrap();
    put(&plain, "other", "v").await;
    assert!(matches!(cluster.lead(0).await, Err(Error::ForeignWriter)));
    plain.close().await.unwrap();
    delete_all(&*cluster.tables, "db/wal").await;
    assert!(matches!(cluster.lead(0).await, Err(Error::ForeignWriter)));
}

#[tokio::test]
async fn a_new_cluster_adopts_a_database_only_if_it_is_told_to_and_no_other_has_it() {
    let tables = Arc::new(InMemory::new());
    let lead = async |node: &Node| node.0.lead("db", tables.clone(), |it| it).await;
    let plain = Db::open("db", tables.clone()).await.unwrap();
    plain.put("closed", "v").await.unwrap();
    plain.close().await.unwrap();
    let plain = Db::open("db", tables.clone()).await.unwrap();
    put(&plain, "unflushed", "v").await;
    let (untold, _directory) = start_all(ANY_1, |it| it).await;
    assert!(matches!(lead(&untold[0]).await, Err(Error::WrongDatabase { .. })));

    let (nodes, _directory) = start_all(ANY_1, Wal::adopt_existing).await;
    let db = lead(&nodes[0]).await.unwrap();
    assert!(async { plain.put("late", "v").await?.await_durable().await }.await.is_err());
    checkpoint(&db).await;
    put(&db, "logged", "v").await;
    nodes[0].0.node().hand_over("b").await.unwrap();
    let db = lead(&nodes[1]).await.unwrap();
    db.close().await.unwrap();

    // That is also the way on once a cluster is lost.
    let (next, _directory) = start_all(ANY_1, Wal::adopt_existing).await;
    assert!(matches!(lead(&next[0]).await, Err(Error::WrongDatabase { .. })));
    tables.delete(&"db/syncrep".into()).await.unwrap();
    let db = lead(&next[0]).await.unwrap();
    for key in ["closed", "unflushed", "logged"] {
        assert!(get(&db, key).await.is_some(), "{key}");
    }
    assert!(matches!(lead(&nodes[1]).await, Err(Error::WrongDatabase { .. })));
}
