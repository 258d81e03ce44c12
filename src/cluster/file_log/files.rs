//! All that the log asks of a file system. The tests have one whose power can be cut.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;

use crate::stored::{self, Lock, at_path};

/// What a bad sector makes unreadable.
pub(super) const PAGE_BYTES: usize = 4096;

/// The name of a segment, a spare or a base.
pub(super) fn numbered(number: u64, suffix: &str) -> String {
    format!("{number:016x}{suffix}")
}

/// Returns `None` unless [`numbered`] gives exactly that `name`.
pub(super) fn number_in(name: &str, suffix: &str) -> Option<u64> {
    let number = u64::from_str_radix(name.strip_suffix(suffix)?, 16).ok()?;
    (name == numbered(number, suffix)).then_some(number)
}

pub(super) fn invalid(
    directory: &dyn Directory,
    name: &str,
    why: impl Into<Box<dyn std::error::Error + Send + Sync>>,
) -> io::Error {
    at_path(&directory.path(name))(io::Error::new(ErrorKind::InvalidData, why))
}

pub(super) struct Salvaged {
    pub(super) bytes: Vec<u8>,
    /// Where the last one ends in the file.
    pub(super) last_bad_sector: Option<u64>,
}

/// Reads what can be read, with zeros for each bad sector. The checksums then find those as they
/// find any other damage.
pub(super) fn salvage(file: &dyn File, offset: u64, length: usize) -> io::Result<Salvaged> {
    let read = |offset, length| match file.read(offset, length) {
        Err(error) if error.kind() == ErrorKind::InvalidData => Ok(None),
        bytes => bytes.map(Some),
    };
    if let Some(bytes) = read(offset, length)? {
        return Ok(Salvaged { bytes, last_bad_sector: None });
    }
    let (mut bytes, mut last_bad_sector) = (Vec::new(), None);
    let (mut start, end) = (offset, file.length()?.min(offset + length as u64));
    while start < end {
        let next = end.min((start + 1).next_multiple_of(PAGE_BYTES as u64));
        match read(start, (next - start) as usize)? {
            Some(page) => bytes.extend(page),
            None => last_bad_sector = Some(next),
        }
        bytes.resize((next - offset) as usize, 0);
        start = next;
    }
    Ok(Salvaged { bytes, last_bad_sector })
}

#[doc(hidden)]
pub trait Directory: Send + Sync {
    /// Of the file called `name`, for messages.
    fn path(&self, name: &str) -> PathBuf;
    fn names(&self) -> io::Result<Vec<String>>;
    fn open(&self, name: &str) -> io::Result<Arc<dyn File>>;
    fn create(&self, name: &str) -> io::Result<Arc<dyn File>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

#[doc(hidden)]
pub trait File: Send + Sync {
    fn length(&self) -> io::Result<u64>;
    /// Returns fewer bytes only at the end of the file. A bad sector is an error of the kind
    /// [`InvalidData`](ErrorKind::InvalidData).
    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn shorten(&self, length: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// A directory, and what keeps other writers out of it. Readers go on without that.
pub(super) struct LockedDirectory {
    pub(super) directory: Arc<dyn Directory>,
    pub(super) _lock: Option<Lock>,
}

impl LockedDirectory {
    pub(super) fn open(path: PathBuf) -> io::Result<Self> {
        let lock = || {
            stored::create_directory(&path)?;
            // Nobody can delete the directory's own lock. Windows has none, nor deletes an open file.
            let file =
                if cfg!(unix) { fs::File::open(&path) } else { Lock::file(&path.join("lock")) };
            Lock::try_on(file?)?
                .map_err(|_| io::Error::new(ErrorKind::ResourceBusy, "this log is open already"))
        };
        let _lock = Some(lock().map_err(at_path(&path))?);
        Ok(Self { directory: Arc::new(RealDirectory(path)), _lock })
    }
}

pub(super) struct RealDirectory(pub(super) PathBuf);

impl RealDirectory {
    fn file(&self, name: &str, is_new: bool) -> io::Result<Arc<dyn File>> {
        let file = stored::private_file().read(true).create_new(is_new).open(self.path(name));
        Ok(Arc::new(RealFile {
            file: file.map_err(at_path(&self.path(name)))?,
            directory: self.0.clone(),
        }))
    }
}

impl Directory for RealDirectory {
    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn names(&self) -> io::Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        fs::read_dir(&self.0)
            .and_then(|entries| entries.map(name).collect())
            .map_err(at_path(&self.0))
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.file(name, false)
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        self.file(name, true)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path(from), self.path(to)).map_err(at_path(&self.path(to)))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.path(name)).map_err(at_path(&self.path(name)))
    }

    fn sync(&self) -> io::Result<()> {
        stored::sync_directory(&self.0).map_err(at_path(&self.0))
    }
}

/// `ERROR_CRC`, or `EIO`.
const BAD_SECTOR: i32 = if cfg!(windows) { 23 } else { 5 };

struct RealFile {
    file: fs::File,
    /// For messages. The file's own name changes when a spare becomes a segment.
    directory: PathBuf,
}

impl RealFile {
    fn attempt<T>(&self, call: impl FnOnce(&fs::File) -> io::Result<T>) -> io::Result<T> {
        call(&self.file).map_err(at_path(&self.directory))
    }
}

impl File for RealFile {
    fn length(&self) -> io::Result<u64> {
        self.attempt(|file| Ok(file.metadata()?.len()))
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length);
        self.attempt(|file| {
            let mut part = io::Read::take(At(file, offset), length as u64);
            io::Read::read_to_end(&mut part, &mut bytes).map_err(|error| {
                match error.raw_os_error() {
                    Some(BAD_SECTOR) => io::Error::new(ErrorKind::InvalidData, error),
                    _ => error,
                }
            })
        })?;
        Ok(bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.attempt(|file| io::Write::write_all(&mut At(file, offset), bytes))
    }

    fn shorten(&self, length: u64) -> io::Result<()> {
        self.attempt(|file| file.set_len(length))
    }

    fn sync(&self) -> io::Result<()> {
        self.attempt(fs::File::sync_data)
    }
}

/// A file with a position of its own, since the reader and the writer share one.
struct At<'a>(&'a fs::File, u64);

impl io::Read for At<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_at;
        #[cfg(windows)]
        let read = std::os::windows::fs::FileExt::seek_read;
        read(self.0, buffer, self.1).inspect(|&bytes| self.1 += bytes as u64)
    }
}

impl io::Write for At<'_> {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        #[cfg(unix)]
        let write = std::os::unix::fs::FileExt::write_at;
        #[cfg(windows)]
        let write = std::os::windows::fs::FileExt::seek_write;
        write(self.0, buffer, self.1).inspect(|&bytes| self.1 += bytes as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
