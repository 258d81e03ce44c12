//! Drops each public future at each point where it waits, and checks what its docs say of that.

use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use syncrep::driver::Config;
use syncrep::failover::{ClusterRecord, FileStore, RecordError, Store};
use syncrep::{Level, Lsn};

use crate::rig::*;

const TICK: Duration = Duration::from_millis(1);
const DISK_OPS: &[Op] = &[Op::FindEnd, Op::Append, Op::Truncate, Op::Sync, Op::Read];
const STORE_OPS: &[Op] = &[Op::Load, Op::Swap];

/// With this, every call that the node makes for a future takes a tick.
fn slow_down(cluster: &Cluster, name: &str, disk: &Disk) {
    disk.faults.set(DISK_OPS, Fault::Takes(TICK));
    disk.state.faults.set(STORE_OPS, Fault::Takes(TICK));
    cluster.path(name, "store").set(STORE_OPS, Fault::Takes(TICK));
    for other in ["a", "b", "c"] {
        cluster.path(name, other).set(&[Op::Dial, Op::Carry], Fault::Takes(TICK));
    }
}

/// Polls `future` once, and then for this many ticks. Returns its output, if it got that far.
async fn run_for<T>(ticks: u32, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    match std::future::poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending if ticks == 0 => None,
        Poll::Pending => timeout(ticks * TICK, future).await.ok(),
    }
}

/// Runs `scene` with ever more ticks, until it says that its future has finished.
async fn at_each_point(fewest: u32, scene: impl AsyncFn(u32) -> bool) {
    for ticks in 0..1000 {
        if scene(ticks).await {
            return assert!(ticks >= fewest, "it was over in {ticks} ticks");
        }
    }
    panic!("it never finished");
}

#[tokio::test(start_paused = true)]
async fn open() {
    for is_new in [false, true] {
        at_each_point(4, async |ticks| {
            let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
            let before = commit_many(&leader, 3).await;
            let disk = Some(cluster.kill("b").await).filter(|_| !is_new).unwrap_or_default();
            let log = disk.content().bytes.clone();
            slow_down(&cluster, "b", &disk);
            let is_finished = run_for(ticks, cluster.open("b", disk.clone())).await.is_some();
            if !is_finished {
                assert_eq!(disk.content().bytes, log);
                disk.faults.clear();
                disk.state.faults.clear();
                cluster.open("b", disk).await.unwrap();
            }
            let after = commit_many(&leader, 3).await;
            assert_eq!(cluster.disk("b").content().durable, [before, after].concat());
            is_finished
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn take_over_and_its_check() {
    for is_check in [false, true] {
        at_each_point(4, async |ticks| {
            let (cluster, leader) = Cluster::of_three().await;
            let c = cluster.stop("c").await;
            leader.commit(b"kept").await.unwrap();
            slow_down(&cluster, "c", &c);
            let c = cluster.open_idle("c", c).await.unwrap();

            let dial = |peer: String| cluster.dial("c", &peer);
            let outcome = if is_check {
                run_for(ticks, c.check_take_over(dial)).await
            } else {
                run_for(ticks, async { c.take_over(dial).await.map(drop) }).await
            };
            sleep(if is_check { TIMEOUT } else { Duration::ZERO }).await;
            assert!(!is_check || !leader.rep().is_closed());
            let leader = cluster.take_over("c").await.unwrap();
            sleep(2 * TIMEOUT).await;
            assert!(commits_within(&leader, MOMENT).await && cluster.log("c") == b"kept!");
            outcome.map(Result::unwrap).is_some()
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn follow_and_serve() {
    for drops_serve in [false, true] {
        at_each_point(4, async |ticks| {
            let (cluster, leader) =
                Cluster::start("b", &["a", "b"], Config::default().send_bytes(2)).await;
            let (disk, end) =
                (cluster.stop("b").await, leader.submit(b"streamed").await.unwrap().lsn());
            slow_down(&cluster, "b", &disk);
            let (a, b) = (cluster.node("a"), cluster.open_idle("b", disk).await.unwrap());
            let (near, far) = tokio::io::duplex(PIPE_BYTES);
            let (follow, serve) = (b.follow(async |_| Ok(near)), a.serve_peer("b", far));
            // The other end finds the connection closed.
            if drops_serve {
                timeout(MOMENT, async { tokio::join!(run_for(ticks, serve), follow) })
                    .await
                    .unwrap();
            } else {
                let (_, served) =
                    timeout(MOMENT, async { tokio::join!(run_for(ticks, follow), serve) })
                        .await
                        .unwrap();
                served.unwrap_err();
            }
            assert_eq!(leader.rep().snapshots().iter().len(), 0);

            let is_finished = leader.rep().is_confirmed(end, Level::Flush);
            tokio::select! {
                why = b.follow(|peer| cluster.dial("b", &peer)) => panic!("{why}"),
                confirmed = leader.rep().wait(end, Level::Flush) => confirmed.unwrap(),
            };
            assert_eq!(cluster.log("b"), b"streamed");
            is_finished
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn commit_submit_and_append() {
    for call in ["commit", "submit", "append"] {
        at_each_point(2, async |ticks| {
            let (cluster, leader) =
                Cluster::start("b", &["a", "b"], Config::default().queue_bytes(1)).await;
            slow_down(&cluster, "a", &cluster.disk("a"));
            for record in [b"1", b"2"] {
                leader.submit(record).await.unwrap();
            }
            let outcome = match call {
                "commit" => run_for(ticks, async { leader.commit(b"xyz").await.is_ok() }).await,
                "submit" => run_for(ticks, async { leader.submit(b"xyz").await.is_ok() }).await,
                _ => run_for(ticks, async { leader.submit(b"xyz").await.is_ok() }).await,
            };
            assert!(commits_within(&leader, MOMENT).await);
            match &cluster.log("b")[..] {
                b"12!" => assert_eq!(outcome, None),
                b"12xyz!" => assert!(outcome == Some(true) || call == "commit"),
                other => panic!("{other:?}"),
            }
            outcome.is_some()
        })
        .await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_calls_that_only_wait() {
    at_each_point(2, async |ticks| {
        let (cluster, leader) = Cluster::start("b", &["a", "b"], Config::default()).await;
        let (submitted, b) = (leader.submit(b"x").await.unwrap(), cluster.node("b"));
        slow_down(&cluster, "a", &cluster.disk("a"));
        let waits = async || {
            let (confirmed, ..) = tokio::join!(
                b.confirmed_beyond(Lsn::ZERO),
                submitted.confirm(Level::Flush),
                leader.rep().wait(submitted.lsn(), Level::Flush),
            );
            at_once(b.applied(confirmed.unwrap())).unwrap();
            submitted.confirm(Level::Apply).await.unwrap();
        };
        let endless = async { tokio::join!(leader.ended(), b.stopped()) };
        let (outcome, never) = tokio::join!(run_for(ticks, waits()), run_for(ticks, endless));
        waits().await;
        assert!(never.is_none() && commits_within(&leader, MOMENT).await);
        outcome.is_some()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn set_policy() {
    at_each_point(1, async |ticks| {
        let (cluster, leader) = Cluster::of_three().await;
        slow_down(&cluster, "a", &cluster.disk("a"));
        let outcome = run_for(ticks, leader.set_policy(policy("b"))).await;
        leader.set_policy(policy("c")).await.unwrap();
        sleep(TIMEOUT).await;
        assert_eq!(Vec::from_iter(record_in(&cluster.record).policies()), [&policy("c")]);
        assert_eq!(leader.rep().policy(), policy("c"));
        outcome.is_some()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn shut_down() {
    at_each_point(1, async |ticks| {
        let (cluster, leader) = Cluster::of_three().await;
        let a = cluster.node("a");
        slow_down(&cluster, "a", a.log());
        leader.commit(b"x").await.unwrap();
        let outcome = run_for(ticks, a.shut_down()).await;
        timeout(MOMENT, async { tokio::join!(a.stopped(), leader.ended()) }).await.unwrap();
        outcome.is_some()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn the_records_own_calls() {
    at_each_point(4, async |ticks| {
        let store = FaultyStore::default();
        store.faults.set(STORE_OPS, Fault::Takes(TICK));
        let calls = async {
            ClusterRecord::create(&store, "test", policy("a")).await?;
            ClusterRecord::load(&store).await?;
            ClusterRecord::accept_loss(&store, policy("b")).await
        };
        let outcome = run_for(ticks, calls).await;
        match ClusterRecord::load(&store).await {
            Ok(record) => assert_eq!(
                *record.policy(),
                policy(if record.term().get() == 1 { "a" } else { "b" })
            ),
            Err(error) => assert!(matches!(error, RecordError::Missing)),
        }
        outcome.map(Result::unwrap).is_some()
    })
    .await;
}

/// Its calls wait at one point only, for their thread.
#[tokio::test]
async fn a_file_stores_swap() {
    let directory = tempfile::tempdir().unwrap();
    let store = FileStore::new(directory.path().join("value"));
    let _ = tokio::join!(
        run_for(0, store.compare_and_swap(None, b"dropped")),
        run_for(0, store.load())
    );
    let is_swapped = store.compare_and_swap(None, b"later").await.unwrap();
    assert_eq!(
        store.load().await.unwrap().unwrap(),
        if is_swapped { &b"later"[..] } else { b"dropped" }
    );
}
