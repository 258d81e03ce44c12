use std::io;
use std::sync::Mutex;

use syncrep::failover::Publishes::AfterSync;
use syncrep::failover::{ClusterRecord, Failover, FileStore, NodeState, RecordError, Store, Term};
use syncrep::primary::Primary;
use syncrep::{Level, Lsn, Policy, Unconfirmed, limits};

use crate::machine::{Machine, at_once, cluster, new_store, record_in};
use crate::memory::MemoryStore;
use crate::support::{connect_at, peek, policy};

fn policies(store: &MemoryStore) -> Vec<String> {
    record_in(store).policies().map(Policy::to_string).collect()
}

#[test]
fn a_record_is_created_once_and_names_its_nodes() {
    let store = MemoryStore::default();
    assert!(matches!(at_once(ClusterRecord::load(&store)), Err(RecordError::Missing)));
    assert!(matches!(at_once(Failover::begin(&store)), Err(RecordError::Missing)));
    let create = |name: &str, text| at_once(ClusterRecord::create(&store, name, policy(text)));
    assert!(matches!(create("test", "ANY 1 (a, *)"), Err(RecordError::Wildcard)));
    assert!(create("test", "").is_err(), "no failover would know where the existing WAL is");
    assert!(matches!(create("", "a"), Err(RecordError::InvalidName(_))));
    assert!(matches!(create(&"x".repeat(1025), "a"), Err(RecordError::InvalidName(_))));

    let record = create("test", "a").unwrap();
    assert_eq!((record.cluster(), record.term(), record.primary()), ("test", Term::FIRST, None));
    assert!(matches!(NodeState::new("", &record), Err(RecordError::InvalidName(_))));
    assert!(matches!(create("other", "b"), Err(RecordError::AlreadyExists)));
    assert_eq!(record_in(&store), record);
}

#[test]
fn a_policy_is_stored_first_and_its_elders_go_once_it_is_established() {
    let (store, mut primary, _machines) = cluster::<3>("ANY 1 (b)", AfterSync);
    assert_eq!(
        (policies(&store), record_in(&store).primary()),
        (vec!["ANY 1 (b)".into()], Some("a"))
    );

    at_once(primary.set_policy(policy("ANY 1 (c)"))).unwrap();
    let mut c = connect_at(primary.rep(), "c", 3);
    at_once(primary.maintain()).unwrap();
    assert_eq!(policies(&store), ["ANY 1 (b)", "ANY 1 (c)"]);

    c.reply(crate::support::at(4)).unwrap();
    at_once(primary.maintain()).unwrap();
    assert_eq!(policies(&store), ["ANY 1 (c)"]);
    assert!(matches!(at_once(primary.set_policy(policy("*"))), Err(RecordError::Wildcard)));
    assert_eq!(primary.rep().policy(), policy("ANY 1 (c)"));
}

#[test]
fn a_deposed_primary_cannot_weaken_its_policy() {
    let (store, mut primary, _machines) = cluster::<3>("ANY 2 (b, c)", AfterSync);
    let mut commit = primary.rep().wait(Lsn::new(5), Level::Flush);
    at_once(Failover::begin(&store)).unwrap();
    let refused = at_once(primary.set_policy(Policy::empty()));
    assert!(matches!(refused, Err(RecordError::Deposed(term)) if term.get() == 3));
    assert_eq!((peek(&mut commit), policies(&store).len()), (Some(Err(Unconfirmed::Closed)), 1));
}

#[test]
fn a_policy_that_bypasses_the_record_closes_the_coordinator() {
    let (_store, primary, _machines) = cluster::<3>("ANY 2 (b, c)", AfterSync);
    let mut commit = primary.rep().wait(Lsn::new(5), Level::Flush);
    primary.rep().set_policy(Policy::empty());
    assert_eq!(peek(&mut commit), Some(Err(Unconfirmed::Closed)));
    assert_eq!(primary.rep().policy(), policy("ANY 2 (b, c)"));
}

#[test]
fn a_choice_that_is_delivered_twice_gives_one_primary() {
    let store = new_store("a");
    let mut a = Machine::new("a", &store);
    let choice = a.choose(&mut [], &store);
    let mut twin = Machine::open(a.receiver.state().clone(), b"");
    let _first =
        at_once(Primary::take_office(a.mandate(&choice, &store), store.clone(), AfterSync))
            .unwrap();
    assert!(a.receiver.lead(&choice, Lsn::ZERO, Policy::empty(), 8).is_err());

    let second =
        at_once(Primary::take_office(twin.mandate(&choice, &store), store.clone(), AfterSync));
    assert!(matches!(second, Err(RecordError::TermTaken(_))));

    // Its empty log is the one that was chosen, but leading would make it count as whole.
    let mut wiped = Machine::new("a", &store);
    assert!(wiped.receiver.lead(&choice, Lsn::ZERO, Policy::empty(), 8).is_err());
    assert!(wiped.receiver.state().is_rebuilding());
}

type Swap = (Option<Vec<u8>>, Vec<u8>);

/// While `held` is `Some(None)`, the next swap times out and is kept there.
#[derive(Default)]
struct Slow {
    store: MemoryStore,
    held: Mutex<Option<Option<Swap>>>,
}

impl Store for &Slow {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.store.load().await
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        if let Some(held @ None) = &mut *self.held.lock().unwrap() {
            *held = Some((old.map(<[u8]>::to_vec), new.to_vec()));
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.store.compare_and_swap(old, new).await
    }
}

#[test]
fn a_pruning_that_timed_out_cannot_land_on_a_record_that_looks_the_same() {
    let slow = Slow { store: new_store("a"), ..Slow::default() };
    let mut a = Machine::new("a", &slow.store);
    let choice = a.choose(&mut [], &slow.store);
    let mut primary =
        at_once(Primary::take_office(a.mandate(&choice, &slow.store), &slow, AfterSync)).unwrap();
    for text in ["b", "c"] {
        at_once(primary.set_policy(policy(text))).unwrap();
    }
    let (c, before) = (connect_at(primary.rep(), "c", 0), policies(&slow.store));
    *slow.held.lock().unwrap() = Some(None);
    assert!(matches!(at_once(primary.maintain()), Err(RecordError::Store(_))));

    drop(c);
    for text in ["b", "c"] {
        at_once(primary.set_policy(policy(text))).unwrap();
    }
    assert_eq!(policies(&slow.store), before);
    let (old, new) = slow.held.lock().unwrap().take().flatten().unwrap();
    assert!(!at_once(slow.store.compare_and_swap(old.as_deref(), &new)).unwrap());
}

#[test]
fn a_policy_that_was_stored_but_never_in_force_does_not_stay_the_latest() {
    let slow = Slow { store: new_store("a"), ..Slow::default() };
    let mut a = Machine::new("a", &slow.store);
    let choice = a.choose(&mut [], &slow.store);
    let mut primary =
        at_once(Primary::take_office(a.mandate(&choice, &slow.store), &slow, AfterSync)).unwrap();
    *slow.held.lock().unwrap() = Some(None);
    assert!(at_once(primary.set_policy(Policy::empty())).is_err());
    *slow.store.value() = slow.held.lock().unwrap().take().flatten().map(|(_, new)| new);

    at_once(primary.maintain()).unwrap();
    assert_eq!(*record_in(&slow.store).policy(), policy("a"));
}

#[test]
fn a_record_that_refuses_a_new_policy_takes_an_old_one_and_a_new_primary() {
    let (store, mut primary, [mut a, mut b]) = cluster("b", AfterSync);
    let most = limits::RECORD_POLICIES / 2;
    // Storing them one by one would take a minute. The count of policies is at byte 45.
    let bytes = store.value().clone().unwrap();
    let (head, only) = (&bytes[..45], &bytes[49..bytes.len() - 4]);
    let others = only.repeat(most - 1);
    let full = [head, &(most as u32).to_be_bytes(), &others, only, &[0; 4]].concat();
    *store.value() = Some(crate::formats::with_right_checksum(full));

    assert!(matches!(at_once(primary.set_policy(policy("c"))), Err(RecordError::Full)));
    let mut successor = b.take_over(&mut [&mut a], &store, AfterSync);
    for text in ["a", "c", "d", "a"] {
        at_once(successor.set_policy(policy(text))).unwrap();
    }
    assert!(matches!(at_once(successor.set_policy(policy("e"))), Err(RecordError::Full)));
}

#[test]
fn a_store_whose_swaps_all_fail_is_given_up() {
    struct Stubborn(MemoryStore);
    impl Store for Stubborn {
        async fn load(&self) -> io::Result<Option<Vec<u8>>> {
            self.0.load().await
        }

        async fn compare_and_swap(&self, _: Option<&[u8]>, _: &[u8]) -> io::Result<bool> {
            Ok(false)
        }
    }
    let error = at_once(Failover::begin(&Stubborn(new_store("a")))).unwrap_err();
    assert!(error.to_string().ends_with("100 swaps in a row have failed"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn failovers_that_race_on_a_file_each_get_a_term_of_their_own() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("not yet/there/record");
    ClusterRecord::create(&FileStore::new(&path), "test", policy("a")).await.unwrap();
    #[cfg(unix)]
    for file in [&path, &path.with_extension("lock")] {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?}");
    }
    let link = directory.path().join("link");
    #[cfg(unix)]
    std::os::unix::fs::symlink(&path, &link).unwrap();

    let mut failovers = tokio::task::JoinSet::new();
    for number in 0..20 {
        let store = FileStore::new(if cfg!(unix) && number % 2 == 0 { &link } else { &path });
        failovers.spawn(async move { Failover::begin(&store).await.unwrap().fence().term().get() });
    }
    let mut terms = failovers.join_all().await;
    terms.sort();
    assert_eq!(terms, (2..22).collect::<Vec<_>>());
}

#[tokio::test]
async fn a_stray_file_is_refused_by_name_and_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let folder = directory.path().join("folder");
    std::fs::create_dir(&folder).unwrap();
    let error = ClusterRecord::load(&FileStore::new(&folder)).await.unwrap_err();
    assert!(error.to_string().contains("folder"), "{error}");

    let path = directory.path().join("huge");
    std::fs::File::create(&path).unwrap().set_len(1 << 36).unwrap();
    let error = Failover::begin(&FileStore::new(&path)).await.unwrap_err();
    assert!(
        error.to_string().starts_with("the cluster record is larger than the limit"),
        "{error}"
    );
    assert_eq!(path.metadata().unwrap().len(), 1 << 36);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn calls_that_give_up_on_a_locked_file_leave_no_thread_behind() {
    let directory = tempfile::tempdir().unwrap();
    let lock_path = directory.path().canonicalize().unwrap().join("record.lock");
    let lock = std::fs::File::create(&lock_path).unwrap();
    fs4::FileExt::lock(&lock).unwrap();
    let until_open = async |count: usize| {
        let is_lock =
            |fd: &std::fs::DirEntry| fd.path().read_link().is_ok_and(|to| to == lock_path);
        while std::fs::read_dir("/proc/self/fd").unwrap().flatten().filter(is_lock).count() != count
        {
            tokio::task::yield_now().await;
        }
    };
    let store = FileStore::new(directory.path().join("record"));
    tokio::select! {
        _ = store.load() => panic!("the file is locked"),
        () = until_open(2) => {}
    }
    tokio::time::timeout(std::time::Duration::from_secs(30), until_open(1)).await.unwrap();
}
