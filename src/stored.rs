//! What the stored formats have in common: their envelope, and how a file is made, locked and
//! replaced. On Unix, only the owner may read what is made here.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Puts the name of the format and its version before `body`, and a checksum of all three after it.
pub(crate) fn seal(magic: &[u8; 8], version: u32, body: &[u8]) -> Vec<u8> {
    let mut bytes = [magic, &version.to_be_bytes()[..], body].concat();
    bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
    bytes
}

pub(crate) struct Unsealed<'a> {
    pub(crate) version: u32,
    pub(crate) body: &'a [u8],
}

/// Returns `None` if the bytes are damaged, or of another format. Every version has the same header
/// and checksum, so damage is never mistaken for a later release.
pub(crate) fn unseal<'a>(magic: &[u8; 8], bytes: &'a [u8]) -> Option<Unsealed<'a>> {
    let (checked, checksum) = bytes.split_last_chunk()?;
    let (version, body) = checked.strip_prefix(magic)?.split_first_chunk()?;
    let is_intact = crc32fast::hash(checked).to_be_bytes() == *checksum;
    is_intact.then_some(Unsealed { version: u32::from_be_bytes(*version), body })
}

/// Replaces a file atomically: after a crash, `path` has either the old or the new contents. The
/// caller must then [sync the directory](sync_directory).
pub(crate) fn replace(path: &Path, temporary: &Path, bytes: &[u8]) -> io::Result<()> {
    let replace = || {
        let mut file = private_file().create(true).truncate(true).open(temporary)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(temporary, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(temporary)))
}

/// Creates whatever is missing of an absolute `path`, durably.
pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
    let created: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
    create_scratch_directory(path)?;
    created.iter().filter_map(|path| path.parent()).try_for_each(sync_directory)
}

pub(crate) fn sync_directory(path: &Path) -> io::Result<()> {
    // Windows cannot open a directory as a file.
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}

/// Creates whatever is missing of `path`. A crash may take it away again.
pub(crate) fn create_scratch_directory(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// The options to write a file that may have to be created.
pub(crate) fn private_file() -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true);
    options
}

/// The initial value for a counter that should exceed the counter in any earlier file of the same name.
pub(crate) fn micros_since_1970() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64)
}

/// An exclusive lock on a file. The operating system releases it however the process ends.
#[derive(Debug)]
pub(crate) struct Lock(File);

impl Lock {
    /// Opens a file that is there only to be locked, and creates it if need be.
    pub(crate) fn file(path: &Path) -> io::Result<File> {
        private_file().create(true).truncate(false).open(path)
    }

    /// Gives the file back if somebody else has the lock.
    pub(crate) fn try_on(file: File) -> io::Result<Result<Self, File>> {
        match fs4::FileExt::try_lock(&file) {
            Ok(()) => Ok(Ok(Self(file))),
            Err(fs4::TryLockError::WouldBlock) => Ok(Err(file)),
            Err(fs4::TryLockError::Error(error)) => Err(error),
        }
    }

    /// Whether `path` still names the locked file. Otherwise the lock keeps nobody out.
    #[cfg(feature = "replslot")]
    pub(crate) fn is_at(&self, path: &Path) -> io::Result<bool> {
        match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
            #[cfg(unix)]
            named => {
                use std::os::unix::fs::MetadataExt;
                let (named, held) = (named?, self.0.metadata()?);
                Ok((named.dev(), named.ino()) == (held.dev(), held.ino()))
            }
            #[cfg(not(unix))]
            named => named.map(|_| true),
        }
    }
}

impl Drop for Lock {
    /// Closing the file is not enough. A child that another thread has just forked shares the
    /// descriptor, and would keep the lock until it calls `exec`.
    fn drop(&mut self) {
        let _ = fs4::FileExt::unlock(&self.0);
    }
}

/// Puts `path` in front of an error's message, and keeps its kind.
pub(crate) fn at_path(path: &Path) -> impl Fn(io::Error) -> io::Error {
    #[derive(Debug, thiserror::Error)]
    #[error("{path:?}: {source}")]
    struct FileError {
        path: PathBuf,
        source: io::Error,
    }
    |source| io::Error::new(source.kind(), FileError { path: path.to_owned(), source })
}
