//! A store in one file, for processes that share a file system.
//!
//! Each call takes an exclusive lock on a second file, reads the value, and for a swap replaces it
//! by a rename. The lock puts all calls in one order, and the rename keeps the value whole across a
//! crash.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use futures_channel::oneshot;

use super::Store;
use crate::{limits, stored};

/// A [`Store`] in a file, with `PATH.lock` and `PATH.tmp` beside it. Its directory is created.
///
/// Use it for a node's own state, or for the cluster record if all nodes run on one machine as one user (on
/// Unix, only the owner may read the file). Shared between machines, it is only as reliable as the file
/// system's locks, and is a single point of failure.
///
/// Each call runs on a thread of its own, so it works with any executor and blocks none. A process that is
/// suspended in mid-call holds the lock, and so blocks other processes. A swap whose future is dropped may
/// still take effect, but only if the value is still the expected one.
///
/// ```
/// # use syncrep::failover::*;
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// let store = FileStore::new(directory.path().join("cluster"));
/// assert!(store.compare_and_swap(None, b"one").await?);
/// assert!(!store.compare_and_swap(None, b"two").await?);
/// assert_eq!(store.load().await?.unwrap(), b"one");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct FileStore {
    path: PathBuf,
}

impl FileStore {
    /// A store at `path`. This does no I/O.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into() }
    }

    async fn with_lock<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Locked) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (path, (send, outcome)) = (self.path.clone(), oneshot::channel());
        let run = move || {
            let outcome =
                Locked::take(&path, || send.is_canceled()).and_then(|locked| work(&locked));
            // If the caller has given up, nobody wants it.
            let _ = send.send(outcome.map_err(stored::at_path(&path)));
        };
        thread::Builder::new().name("syncrep-store".into()).spawn(run)?;
        outcome.await.map_err(io::Error::other)?
    }
}

impl Store for FileStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.with_lock(Locked::read).await
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        let (old, new) = (old.map(<[u8]>::to_vec), new.to_vec());
        self.with_lock(move |locked| {
            let is_unchanged = locked.read()? == old;
            if is_unchanged {
                stored::replace(&locked.path, &beside(&locked.path, ".tmp"), &new)?;
                stored::sync_directory(&locked.directory)?;
            }
            Ok(is_unchanged)
        })
        .await
    }
}

struct Locked {
    path: PathBuf,
    directory: PathBuf,
    _lock: stored::Lock,
}

impl Locked {
    fn take(path: &Path, is_given_up: impl Fn() -> bool) -> io::Result<Self> {
        // Through a symbolic link, we would take another lock and replace only the link.
        let path = follow_links(path)?;
        let directory = path.parent().ok_or(ErrorKind::IsADirectory)?.to_owned();
        stored::create_directory(&directory)?;
        let mut file = stored::Lock::file(&beside(&path, ".lock"))?;
        // A blocking lock could not be given up, and each caller that timed out would leave a
        // thread.
        while !is_given_up() {
            file = match stored::Lock::try_on(file)? {
                Ok(_lock) => return Ok(Self { path, directory, _lock }),
                Err(file) => file,
            };
            thread::sleep(Duration::from_millis(1));
        }
        Err(ErrorKind::Interrupted.into())
    }

    fn read(&self) -> io::Result<Option<Vec<u8>>> {
        // The last writer may have died between its rename and its sync. Sync now, so that a crash
        // cannot take back what we are about to read.
        stored::sync_directory(&self.directory)?;
        let file = match File::open(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        // One byte past the limit is enough to have a stray huge file refused.
        let mut bytes = Vec::new();
        file.take(limits::ENCODED_BYTES as u64 + 1).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    /// As many as Linux follows.
    const MOST_LINKS: usize = 40;
    let mut path = std::path::absolute(path)?;
    for _ in 0..MOST_LINKS {
        let Ok(target) = path.read_link() else { return Ok(path) };
        path = path.with_file_name("").join(target);
    }
    Err(io::Error::other("too many levels of symbolic links"))
}

fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}
