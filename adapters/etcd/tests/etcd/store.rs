use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use syncrep::conformance::check_store;
use syncrep::failover::{ClusterRecord, Store};
use syncrep::limits;
use syncrep_etcd::EtcdStore;
use syncrep_etcd::etcd_client::{Client, ConnectOptions, GetOptions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::server::Etcd;
use crate::servers::once_ready;

async fn store_in(etcd: &Etcd) -> EtcdStore {
    EtcdStore::connect(&etcd.urls, "key", None).await.unwrap()
}

#[tokio::test]
async fn it_keeps_the_promises_of_a_store_through_any_member() {
    let (etcd, mut turn) = (Etcd::start::<3>().await, 0);
    let connect = async || {
        turn += 1;
        EtcdStore::connect([&etcd.urls[turn % 3]], "key", None).await
    };
    check_store(connect).await.unwrap();
}

#[tokio::test]
async fn a_record_of_any_size_is_swapped_whole_and_leaves_no_parts_behind() {
    let etcd = Etcd::start::<1>().await;
    let (store, mut client) =
        (store_in(&etcd).await, Client::connect(&etcd.urls, None).await.unwrap());
    let mut old = None;
    for (size, most_keys) in [(800_000, 1), (limits::ENCODED_BYTES, 17), (3 << 20, 7), (10, 1)] {
        let [one, other] =
            [1, 2].map(|byte| Vec::from_iter((0..size).map(|at| (at % 251) as u8 ^ byte)));
        let won = tokio::join!(
            store.compare_and_swap(old.as_deref(), &one),
            store.compare_and_swap(old.as_deref(), &other)
        );
        let won = (won.0.unwrap(), won.1.unwrap());
        assert_ne!(won.0, won.1);
        old = Some(if won.0 { one } else { other });
        assert!(store.load().await.unwrap() == old);
        // The loser's parts go with the next swap.
        let keys = client
            .get("key", Some(GetOptions::new().with_prefix().with_count_only()))
            .await
            .unwrap();
        assert!(keys.count() <= most_keys, "{} keys for {size} bytes", keys.count());
    }
}

#[tokio::test]
async fn a_record_that_was_stored_plainly_or_in_parts_of_version_1_is_read() {
    let etcd = Etcd::start::<1>().await;
    let (store, mut client) =
        (store_in(&etcd).await, Client::connect(&etcd.urls, None).await.unwrap());
    let sample = include_bytes!("../../../../tests/data/formats/cluster-record-v1/record");
    client.put("key", &sample[..], None).await.unwrap();
    assert_eq!(ClusterRecord::load(&store).await.unwrap().cluster(), "test");

    client.put("key/parts/0000000000000007/0000", &sample[..9], None).await.unwrap();
    client.put("key/parts/0000000000000007/0001", &sample[9..], None).await.unwrap();
    client.put("key", &b"SYNCPART\0\0\0\x01\0\0\0\0\0\0\0\x07"[..], None).await.unwrap();
    assert_eq!(store.load().await.unwrap().unwrap(), sample);
    client.put("key", &b"SYNCPART\0\0\0\x02"[..], None).await.unwrap();
    assert!(store.load().await.unwrap_err().to_string().contains("needs a later release"));
}

#[tokio::test]
async fn a_member_that_falls_silent_is_passed_over() {
    let etcd = Etcd::start::<3>().await;
    let (store, mut old) = (store_in(&etcd).await, None);
    for member in 0..3 {
        etcd.signal(member, "STOP").await;
        assert!(
            store
                .compare_and_swap(old.as_ref().map(|it: &[u8; 1]| &it[..]), &[member as u8])
                .await
                .unwrap()
        );
        old = Some([member as u8]);
        etcd.signal(member, "CONT").await;
    }
}

#[tokio::test]
async fn a_swap_whose_answer_is_lost_has_succeeded() {
    let (etcd, proxy) = (Etcd::start::<1>().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (urls, has_swallowed) = (
        [format!("http://{}", proxy.local_addr().unwrap()), etcd.urls[0].clone()],
        Arc::new(AtomicBool::new(false)),
    );
    let (address, is_deaf) = (etcd.urls[0].replace("http://", ""), Arc::clone(&has_swallowed));
    tokio::spawn(async move {
        while let Ok((mut near, _)) = proxy.accept().await {
            let (mut far, is_deaf) =
                (TcpStream::connect(&address).await.unwrap(), Arc::clone(&is_deaf));
            tokio::spawn(async move {
                let (mut up, mut down) = ([0; 4096], [0; 4096]);
                loop {
                    tokio::select! {
                        Ok(bytes @ 1..) = near.read(&mut up) => {
                            is_deaf.fetch_or(up[..bytes].windows(6).any(|it| it == b"marked"), Ordering::SeqCst);
                            far.write_all(&up[..bytes]).await?;
                        }
                        Ok(bytes @ 1..) = far.read(&mut down), if !is_deaf.load(Ordering::SeqCst) => near.write_all(&down[..bytes]).await?,
                        else => return std::io::Result::Ok(()),
                    }
                }
            });
        }
    });
    let store = EtcdStore::connect(urls, "key", None).await.unwrap();
    assert!(store.compare_and_swap(None, b"marked").await.unwrap());
    assert!(has_swallowed.load(Ordering::SeqCst));
}

#[tokio::test]
async fn a_token_that_has_lapsed_is_renewed_and_the_password_is_never_shown() {
    let mut etcd = Etcd::start::<1>().await;
    let mut admin = Client::connect(&etcd.urls, None).await.unwrap();
    admin.user_add("root", "hunter2", None).await.unwrap();
    admin.user_grant_role("root", "root").await.unwrap();
    admin.auth_enable().await.unwrap();
    let connect = async |etcd: &Etcd, password| {
        EtcdStore::connect(
            &etcd.urls,
            "key",
            Some(ConnectOptions::new().with_user("root", password)),
        )
        .await
    };
    let refusal = connect(&etcd, "hunter3").await.unwrap_err().to_string();
    assert!(refusal.contains("authentication failed") && !refusal.contains("hunter"), "{refusal}");

    let store = connect(&etcd, "hunter2").await.unwrap();
    assert!(!format!("{store:?}").contains("hunter"));
    // etcd keeps its tokens in memory.
    etcd.restart(0).await;
    once_ready(async || connect(&etcd, "hunter2").await).await;
    assert!(store.compare_and_swap(None, b"one").await.unwrap());
}

#[tokio::test]
async fn a_bad_setting_is_refused_by_its_name() {
    let (etcd, other) = (Etcd::start::<1>().await, Etcd::start::<1>().await);
    let (url, other_url) = (&*etcd.urls[0], &*other.urls[0]);
    for (urls, key, expected) in [
        (&[][..], "key", "endpoints: there are none"),
        (&[url], "", "key: it cannot be empty"),
        (&[url, "http://not a url"], "key", "endpoints: \"http://not a url\""),
        (&[url, other_url], "key", "is of another etcd cluster"),
    ] {
        let error = EtcdStore::connect(urls.iter().copied(), key, None).await.unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[tokio::test]
async fn an_endpoint_of_another_cluster_is_not_used_even_if_it_was_silent_at_the_start() {
    let (etcd, other) = (Etcd::start::<1>().await, Etcd::start::<1>().await);
    other.signal(0, "STOP").await;
    let store = EtcdStore::connect([&etcd.urls[0], &other.urls[0]], "key", None).await.unwrap();
    other.signal(0, "CONT").await;
    drop(etcd);
    let error = store.load().await.unwrap_err().to_string();
    assert!(error.contains("of another etcd cluster"), "{error}");
}

#[tokio::test]
async fn the_parts_of_a_swap_that_broke_off_go_with_the_next() {
    let etcd = Etcd::start::<1>().await;
    let (store, mut client) =
        (store_in(&etcd).await, Client::connect(&etcd.urls, None).await.unwrap());
    client.put("key/parts/0000000000000007/0000", "left behind", None).await.unwrap();
    assert!(store.compare_and_swap(None, b"small").await.unwrap());
    let parts = client.get("key/", Some(GetOptions::new().with_prefix())).await.unwrap();
    assert_eq!(parts.count(), 0);
}

#[tokio::test]
async fn once_etcd_has_proved_slow_its_answers_are_waited_for() {
    let (etcd, proxy) = (Etcd::start::<1>().await, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (url, address) =
        (format!("http://{}", proxy.local_addr().unwrap()), etcd.urls[0].replace("http://", ""));
    let connections = Arc::new(AtomicUsize::new(0));
    let counted = Arc::clone(&connections);
    tokio::spawn(async move {
        while let Ok((near, _)) = proxy.accept().await {
            counted.fetch_add(1, Ordering::SeqCst);
            let (mut from_near, mut to_near) = near.into_split();
            let (mut from_far, mut to_far) =
                TcpStream::connect(&address).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from_near, &mut to_far).await });
            tokio::spawn(async move {
                let mut answer = [0; 4096];
                while let bytes @ 1.. = from_far.read(&mut answer).await? {
                    if answer[..bytes].windows(4).any(|it| it == b"slow") {
                        tokio::time::sleep(Duration::from_millis(700)).await;
                    }
                    to_near.write_all(&answer[..bytes]).await?;
                }
                std::io::Result::Ok(())
            });
        }
    });
    assert!(store_in(&etcd).await.compare_and_swap(None, b"slow").await.unwrap());
    let store = EtcdStore::connect([url], "key", None).await.unwrap();
    let before = connections.load(Ordering::SeqCst);
    assert_eq!(store.load().await.unwrap().unwrap(), b"slow");
    assert_eq!(connections.load(Ordering::SeqCst), before);
}
