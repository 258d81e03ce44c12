//! The store, on a real S3 server, and on buckets with each of the faults that real ones have.

#[path = "../../tests/servers.rs"]
mod servers;

use std::fmt;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3Builder, S3ConditionalPut};
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;
use syncrep::conformance::check_store;
use syncrep::failover::Store;
use syncrep_object_store::Object;
use tokio::process::Command;

use crate::servers::{free_addresses, once_ready, program};

#[tokio::test]
async fn it_keeps_the_promises_of_a_store_on_minio() {
    let (directory, [address]) = (tempfile::tempdir().unwrap(), free_addresses());
    std::fs::create_dir_all(directory.path().join("data/clusters")).unwrap();
    let _server = Command::new(program("minio-server", "minio"))
        .args(["server", "data", "--address", &address, "--certs-dir", "certs"])
        .envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", "not-a-secret")])
        .envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CI_CD", "on")])
        .current_dir(directory.path())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    let builder = AmazonS3Builder::new()
        .with_endpoint(format!("http://{address}"))
        .with_allow_http(true)
        .with_bucket_name("clusters")
        .with_access_key_id("tester")
        .with_secret_access_key("not-a-secret");
    let bucket = Arc::new(builder.clone().build().unwrap());
    once_ready(async || bucket.list_with_delimiter(None).await).await;

    check_store(async || Object::open(Arc::new(builder.clone().build()?), "orders/record").await)
        .await
        .unwrap();
    let left: Vec<_> =
        bucket.list(None).map_ok(|it| it.location.to_string()).try_collect().await.unwrap();
    assert_eq!(left, ["orders/record"]);

    let unconditional = builder.with_conditional_put(S3ConditionalPut::Disabled).build().unwrap();
    assert!(refusal(unconditional).await.contains("has no conditional writes"));
}

async fn refusal(bucket: impl ObjectStore) -> String {
    Object::open(Arc::new(bucket), "record").await.unwrap_err().to_string()
}

#[tokio::test]
async fn a_bucket_that_does_not_honour_conditions_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let files = LocalFileSystem::new_with_prefix(directory.path()).unwrap();
    assert!(refusal(files).await.contains("has no conditional writes"));
    for (quirk, expected) in [
        (Quirk::IgnoresOnCreate, "ignores the condition of a write that should create"),
        (Quirk::IgnoresOnUpdate, "ignores the condition of a write that should update"),
        (Quirk::ChecksApartFromWriting, "raced to create an object have won"),
    ] {
        let refusal = refusal(Bucket::new(quirk)).await;
        assert!(refusal.contains(expected), "{refusal}");
    }
}

#[tokio::test]
async fn it_keeps_its_promises_on_a_bucket_that_is_odd_but_sound() {
    use Quirk::*;
    for quirk in [GoesByVersion, RepeatsEachWrite, ConflictsNowAndThen, BreaksConnections] {
        let bucket = Arc::new(Bucket::new(quirk));
        let store = Object::open(bucket.clone(), "record").await.unwrap();
        check_store(async || Ok(store.clone())).await.unwrap();
    }
}

#[tokio::test]
async fn a_bad_path_or_a_stray_object_is_refused() {
    let bucket = Arc::new(InMemory::new());
    for path in ["", "a//b", "../a"] {
        let error = Object::open(bucket.clone(), path).await.unwrap_err();
        assert!(error.to_string().starts_with("path: "), "{error}");
    }
    bucket.put(&"huge".into(), vec![0; 9 << 20].into()).await.unwrap();
    let error = Object::open(bucket, "huge").await.unwrap().load().await.unwrap_err();
    assert!(error.to_string().contains("too large"), "{error}");
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Quirk {
    IgnoresOnCreate,
    IgnoresOnUpdate,
    ChecksApartFromWriting,
    /// As Google Cloud Storage does.
    GoesByVersion,
    /// As a client does that has lost the answer.
    RepeatsEachWrite,
    /// It refuses a write whose condition holds.
    ConflictsNowAndThen,
    /// Every other write lands, if it may, and gets no answer.
    BreaksConnections,
}

#[derive(Debug)]
struct Bucket {
    inner: InMemory,
    quirk: Quirk,
    has_just_failed: AtomicBool,
}

impl Bucket {
    fn new(quirk: Quirk) -> Self {
        Self { inner: InMemory::new(), quirk, has_just_failed: AtomicBool::new(false) }
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.quirk)
    }
}

#[async_trait::async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let exists =
            || Error::AlreadyExists { path: path.to_string(), source: "a conflict".into() };
        let mode = match (self.quirk, options.mode) {
            (Quirk::IgnoresOnCreate, PutMode::Create)
            | (Quirk::IgnoresOnUpdate, PutMode::Update(_)) => PutMode::Overwrite,
            (Quirk::ChecksApartFromWriting, PutMode::Create) => {
                self.inner.head(path).await.map_or(Ok(()), |_| Err(exists()))?;
                tokio::task::yield_now().await;
                PutMode::Overwrite
            }
            (Quirk::GoesByVersion, PutMode::Update(it)) => {
                PutMode::Update(UpdateVersion { e_tag: it.version, version: None })
            }
            (Quirk::RepeatsEachWrite, mode) => {
                let _ = self.inner.put_opts(path, payload.clone(), mode.clone().into()).await;
                mode
            }
            (Quirk::ConflictsNowAndThen, _)
                if !self.has_just_failed.fetch_not(Ordering::SeqCst) =>
            {
                return Err(exists());
            }
            (Quirk::BreaksConnections, mode)
                if !self.has_just_failed.fetch_not(Ordering::SeqCst) =>
            {
                let _ = self.inner.put_opts(path, payload, mode.into()).await;
                return Err(Error::Generic { store: "mock", source: "connection reset".into() });
            }
            (_, mode) => mode,
        };
        self.inner.put_opts(path, payload, mode.into()).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let mut found = self.inner.get_opts(path, options).await?;
        if self.quirk == Quirk::GoesByVersion {
            found.meta.version = found.meta.e_tag.replace("the same each time".into());
        }
        Ok(found)
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.inner.delete_stream(paths).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
