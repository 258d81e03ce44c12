//! When a write is durable, who is fenced, and what the options do.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use slatedb::admin::{Admin, CloneSourceSpec};
use slatedb::config::{FlushOptions, FlushType};
use slatedb::object_store::memory::InMemory;
use slatedb::{CloseReason, Db, DbReader, ErrorKind, Settings};
use syncrep::driver::Config;
use syncrep_slatedb::{Error, TablesOnly};

use crate::cluster::*;
use crate::rig;

const FENCED: ErrorKind = ErrorKind::Closed(CloseReason::Fenced);

#[tokio::test]
async fn a_write_is_durable_only_once_the_policy_has_confirmed_it() {
    let cluster = Cluster::new("ANY 2 (a, b, c)").await;
    cluster.nodes[2].0.node().shut_down().await;
    let written = cluster.db.put("k", "v").await.unwrap();
    let rep = cluster.nodes[0].0.node().leader().unwrap().rep().clone();
    let b_has_it = || {
        rep.snapshots()
            .iter()
            .any(|(_, it)| it.positions().get(syncrep::Level::Flush) == rep.wal_end())
    };
    until(async || rep.durable_end() > rep.watermark(syncrep::Level::Flush) && b_has_it()).await;
    assert!(written.await_durable().now_or_never().is_none());
    assert_eq!(get(&cluster.db, "k").await, None);

    let Cluster { db, nodes: [a, _b, c], directory, .. } = cluster;
    drop(c);
    let _c = start(directory.path(), "c", |it| it).await;
    db.flush().await.unwrap();
    assert_eq!(get(&db, "k").await.unwrap(), "v");

    a.0.node().leader().unwrap().set_policy(syncrep::Policy::empty()).await.unwrap();
    put(&db, "alone", "too").await;
}

#[tokio::test]
async fn a_deposed_writer_is_fenced_and_the_next_has_its_writes() {
    let cluster = Cluster::new(ANY_1).await;
    put(&cluster.db, "k", "first").await;
    cluster.nodes[0].0.read_barrier().await.unwrap();
    assert!(matches!(cluster.nodes[1].0.read_barrier().await, Err(Error::NotPrimary)));

    cluster.nodes[0].0.node().hand_over("b").await.unwrap();
    assert!(matches!(cluster.nodes[0].0.read_barrier().await, Err(Error::NotPrimary)));
    let late = async { cluster.db.put("k", "late").await?.await_durable().await };
    assert_eq!(late.await.unwrap_err().kind(), FENCED);
    let next = cluster.lead(1).await.unwrap();
    assert_eq!(get(&next, "k").await.unwrap(), "first");

    // A second opening in one term replaces the first too.
    put(&next, "k", "second").await;
    let again = cluster.lead(1).await.unwrap();
    assert_eq!(next.put("k", "late").await.unwrap_err().kind(), FENCED);
    assert_eq!(get(&again, "k").await.unwrap(), "second");
    again.close().await.unwrap();
    assert_eq!(get(&cluster.lead(1).await.unwrap(), "k").await.unwrap(), "second");
}

#[tokio::test]
async fn every_node_lets_go_of_what_the_tables_have() {
    let cluster = Cluster::new(ANY_1).await;
    let unflushed = async || cluster.nodes[1].0.unflushed_bytes().await.unwrap();
    put(&cluster.db, "k", &"x".repeat(10_000)).await;
    flush(&cluster.db).await;
    put(&cluster.db, "k", &"x".repeat(1_000)).await;
    until(async || (1_000..1_100).contains(&unflushed().await)).await;
    flush(&cluster.db).await;
    until(async || unflushed().await == 0).await;
}

/// SlateDB shows a flush as soon as the table is uploaded.
#[tokio::test]
async fn a_flush_whose_manifest_is_never_written_loses_nothing() {
    let cluster = Cluster::new(ANY_1).await;
    put(&cluster.db, "k", "v").await;
    cluster.tables.config_mut(|it| it.wait_put_per_call = Duration::from_secs(2));
    let db = cluster.db.clone();
    tokio::spawn(async move {
        db.flush_with_options(FlushOptions { flush_type: FlushType::MemTable }).await
    });
    cluster.db.subscribe().wait_for(|it| it.current_manifest.last_l0_seq() > 0).await.unwrap();
    cluster.tables.config_mut(|it| it.wait_put_per_call = Duration::ZERO);
    put(&cluster.db, "after", "v").await;
    put(&cluster.db, "after", "v").await;
    cluster.nodes[0].0.node().hand_over("b").await.unwrap();
    assert_eq!(get(&cluster.lead(1).await.unwrap(), "k").await.unwrap(), "v");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_that_waits_for_room_as_the_term_ends_is_fenced_too() {
    let (directory, mut nodes) = (rig::create(ANY_1).await, Vec::new());
    for name in rig::NAMES {
        let config = Config::default().queue_bytes(1).failover_timeout(Duration::from_millis(200));
        let wal = rig::open(directory.path(), name, config.priority((name == "a").into())).await;
        nodes.push(rig::connect(directory.path(), wal).await);
    }
    let (wal, tables) = (&nodes[0].0, Arc::new(InMemory::new()));
    for _ in 0..20 {
        let db = wal.lead("db", tables.clone(), |it| it).await.unwrap();
        let mut status = db.subscribe();
        let flushed = status.borrow().durable_seq;
        let writing = tokio::spawn(async move { while db.put("k", "v").await.is_ok() {} });
        status
            .wait_for(|it| it.durable_seq > flushed + 3 || it.close_reason.is_some())
            .await
            .unwrap();
        wal.node().leader().inspect(|it| it.step_down());
        let reason = status.wait_for(|it| it.close_reason.is_some()).await.unwrap().close_reason;
        assert_eq!(reason, Some(CloseReason::Fenced));
        writing.await.unwrap();
    }
}

#[tokio::test]
async fn a_clone_and_a_reader_see_what_was_flushed() {
    let Cluster { db, tables, nodes: _nodes, directory: _directory } = Cluster::new(ANY_1).await;
    db.put("k", "flushed").await.unwrap();
    flush(&db).await;
    put(&db, "k", "later").await;
    let admin =
        Admin::builder("clone", tables.clone()).with_wal_admin(Arc::new(TablesOnly)).build();
    admin.create_clone_builder_from_source(CloneSourceSpec::new("db")).build().await.unwrap();
    assert_eq!(
        get(&Db::open("clone", tables.clone()).await.unwrap(), "k").await.unwrap(),
        "flushed"
    );
    let options = slatedb::config::DbReaderOptions { skip_wal_replay: true, ..Default::default() };
    let reader = DbReader::builder("db", tables).with_options(options).build().await.unwrap();
    assert_eq!(reader.get("k").await.unwrap().unwrap(), "flushed");
}

#[tokio::test]
async fn a_block_transformer_covers_the_log() {
    struct Invert;
    #[async_trait::async_trait]
    impl slatedb::BlockTransformer for Invert {
        async fn encode(&self, bytes: Bytes) -> Result<Bytes, slatedb::Error> {
            Ok(bytes.iter().map(|byte| !byte).collect())
        }
        async fn decode(&self, bytes: Bytes) -> Result<Bytes, slatedb::Error> {
            self.encode(bytes).await
        }
    }
    let (nodes, _directory) =
        start_all(ANY_1, |it| it.with_block_transformer(Arc::new(Invert))).await;
    let tables = Arc::new(InMemory::new());
    put(&nodes[0].0.lead("db", tables.clone(), |it| it).await.unwrap(), "k", "secret").await;
    let node = nodes[0].0.node();
    let records =
        node.records(syncrep::Lsn::ZERO..node.read_barrier().await.unwrap()).await.unwrap();
    let has =
        |text: &[u8]| records.iter().any(|(_, it)| it.windows(text.len()).any(|it| it == text));
    assert!(has(&b"secret".map(|byte| !byte)) && !has(b"secret"));

    node.hand_over("b").await.unwrap();
    assert_eq!(
        get(&nodes[1].0.lead("db", tables, |it| it).await.unwrap(), "k").await.unwrap(),
        "secret"
    );
}

#[tokio::test]
async fn settings_that_turn_the_wal_off_are_refused() {
    let cluster = Cluster::new(ANY_1).await;
    put(&cluster.db, "k", "v").await;
    let off = |it: slatedb::DbBuilder<_>| {
        it.with_settings(Settings { wal_enabled: false, ..Settings::default() })
    };
    assert!(matches!(
        cluster.nodes[0].0.lead("db", cluster.tables.clone(), off).await,
        Err(Error::WalDisabled)
    ));
    assert_eq!(get(&cluster.lead(0).await.unwrap(), "k").await.unwrap(), "v");
}
