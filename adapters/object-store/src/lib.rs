//! Keeps a `syncrep` cluster's record in S3, Google Cloud Storage or Azure Blob Storage. Turn on the
//! `aws`, `gcp` or `azure` feature for that client.
//!
//! ```no_run
//! use std::sync::Arc;
//!
//! use syncrep::failover::ClusterRecord;
//! use syncrep_object_store::{Object, object_store::aws::AmazonS3Builder};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let bucket = AmazonS3Builder::new()
//!     .with_endpoint("https://127.0.0.1:9000")
//!     .with_bucket_name("clusters")
//!     .with_access_key_id("id")
//!     .with_secret_access_key("secret")
//!     .build()?;
//! let store = Object::open(Arc::new(bucket), "orders").await?;
//! ClusterRecord::create(&store, "orders", "ANY 1 (a, b, c)".parse()?).await?;
//! # Ok(()) }
//! ```

#![warn(missing_docs, clippy::missing_errors_doc)]

mod conditional;
mod probe;

use std::io;
use std::sync::Arc;

pub use object_store;
use object_store::ObjectStore;
use object_store::path::Path;
use syncrep::failover::Store;

use self::conditional::{get, put_if};

/// A write can be refused for conflicting with another write that then fails too, leaving the object
/// unchanged. A swap makes this many attempts.
const ATTEMPTS: usize = 5;

/// A [`Store`] in one object. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Object {
    bucket: Arc<dyn ObjectStore>,
    path: Path,
}

impl Object {
    /// Opens the store at `path`, after testing that the bucket honours conditional writes, both sequential
    /// and concurrent. The test takes about 70 requests, on objects called `PATH.probe-*`, which it then
    /// deletes.
    ///
    /// # Errors
    ///
    /// If the path is not valid, a request fails, or the bucket ignores conditional writes or does not
    /// support them. A server that only rarely lets two racing writes both succeed may pass the test.
    pub async fn open(bucket: Arc<dyn ObjectStore>, path: &str) -> io::Result<Self> {
        let refused =
            |why: String| io::Error::new(io::ErrorKind::InvalidInput, format!("path: {why}"));
        let path = Path::parse(path).map_err(|error| refused(error.to_string()))?;
        if path.as_ref().is_empty() {
            return Err(refused("it cannot be empty".into()));
        }
        probe::run(&*bucket, &path).await.map(|()| Self { bucket, path })
    }
}

impl Store for Object {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(get(&*self.bucket, &self.path).await?.map(|(value, _)| value))
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        for attempt in 0..ATTEMPTS {
            let (value, version) = get(&*self.bucket, &self.path).await?.unzip();
            if value.as_deref() != old {
                // The client repeats a write whose answer was lost, and the repeat fails its condition. No
                // value is written twice, so finding `new` means that our write has landed.
                return Ok(attempt > 0 && value.as_deref() == Some(new));
            }
            if put_if(&*self.bucket, &self.path, version, new).await? {
                return Ok(true);
            }
        }
        Err(io::Error::other(format!(
            "{} refuses each write of {}, which has not changed",
            self.bucket, self.path
        )))
    }
}
