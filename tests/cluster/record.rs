//! The cluster record, and the store in a file.

use syncrep::failover::{ClusterRecord, FileStore, RecordError, Store, Term};

use crate::rig::*;

#[test]
fn a_record_is_created_once_and_names_its_nodes() {
    let store = MemoryStore::default();
    assert!(matches!(at_once(ClusterRecord::load(&store)), Err(RecordError::Missing)));
    let create = |name: &str, text| at_once(ClusterRecord::create(&store, name, policy(text)));
    assert!(matches!(create("test", "ANY 1 (a, *)"), Err(RecordError::Wildcard)));
    assert!(create("test", "").is_err(), "no failover would know where the existing WAL is");
    assert!(matches!(create("", "a"), Err(RecordError::InvalidName(_))));
    assert!(matches!(create(&"x".repeat(1025), "a"), Err(RecordError::InvalidName(_))));

    let record = create("test", "a").unwrap();
    assert_eq!((record.cluster(), record.term(), record.primary()), ("test", Term::FIRST, None));
    assert!(matches!(create("other", "b"), Err(RecordError::AlreadyExists)));
    assert_eq!(record_in(&store), record);
}

#[cfg(unix)]
#[tokio::test]
async fn links_to_a_file_that_does_not_exist_yet_lead_to_one_record() {
    let directory = tempfile::tempdir().unwrap();
    let [near, far, circle] =
        [("near", "record"), ("far", "./near"), ("circle", "circle")].map(|(link, to)| {
            std::os::unix::fs::symlink(to, directory.path().join(link)).unwrap();
            FileStore::new(directory.path().join(link))
        });
    let record = ClusterRecord::create(&far, "test", policy("a")).await.unwrap();
    let again = ClusterRecord::create(&near, "test", policy("a")).await;
    assert!(matches!(again, Err(RecordError::AlreadyExists)));
    assert_eq!(
        ClusterRecord::load(&FileStore::new(directory.path().join("record"))).await.unwrap(),
        record
    );
    assert!(circle.load().await.unwrap_err().to_string().contains("symbolic links"));
}

#[tokio::test(flavor = "multi_thread")]
async fn changes_that_race_on_a_file_each_get_a_term_of_their_own() {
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

    let mut changes = tokio::task::JoinSet::new();
    for number in 0..20 {
        let store = FileStore::new(if cfg!(unix) && number % 2 == 0 { &link } else { &path });
        changes.spawn(async move {
            ClusterRecord::accept_loss(&store, policy("a")).await.unwrap().term().get()
        });
    }
    let mut terms = changes.join_all().await;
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
    let error = ClusterRecord::accept_loss(&FileStore::new(&path), policy("a")).await.unwrap_err();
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
