//! The directory of slot files. docs/formats.md gives their layout.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use super::{Record, SlotError};
use crate::activity::Feedback;
use crate::lsn::Lsn;
use crate::standby::Kind;
use crate::stored::{self, Lock, Unsealed};

const MAGIC: &[u8; 8] = b"SYNCSLOT";
const VERSION: u32 = 3;
/// The most that is read of a slot's file. It is this large because version 1 of a subscription was
/// stored there.
const MOST_BYTES: u64 = 64 << 20;

/// The extension of a subscription's journal.
pub(super) const JOURNAL: &str = "tables";
/// Room for a subscription to over three million tables.
pub(super) const MOST_JOURNAL_BYTES: u64 = 256 << 20;

const LOST: u8 = 1;
const NEEDS_CHANGE: u8 = 2;
const HAS_FORK: u8 = 4;
const HAS_ATTACHMENT_FORK: u8 = 8;

#[derive(Debug)]
pub(super) struct Directory {
    path: PathBuf,
    lock: Lock,
    /// This keeps others out even if somebody deletes the lock's file. Windows has no such lock.
    _directory_lock: Option<Lock>,
}

impl Directory {
    pub(super) fn open(path: &Path) -> Result<Self, SlotError> {
        let path = std::path::absolute(path).map_err(SlotError::io(path))?;
        stored::create_directory(&path).map_err(SlotError::io(&path))?;

        let held = |file: io::Result<File>, at: &Path| {
            let lock = file.and_then(Lock::try_on).map_err(SlotError::io(at))?;
            lock.map_err(|_| SlotError::Locked(path.clone()))
        };
        let _directory_lock = cfg!(unix).then(|| held(File::open(&path), &path)).transpose()?;
        let lock_path = path.join("lock");
        let lock = held(Lock::file(&lock_path), &lock_path)?;
        Ok(Self { path, lock, _directory_lock })
    }

    /// Fails if the lock's file is gone. The directory may then be gone too, or be another store's.
    pub(super) fn check_lock(&self) -> Result<(), SlotError> {
        let path = self.path.join("lock");
        let is_held = self.lock.is_at(&path).map_err(SlotError::io(&path))?;
        if is_held { Ok(()) } else { Err(SlotError::LockDeleted(path)) }
    }

    /// The prefix keeps a slot called `con` or `nul` from naming a device on Windows.
    pub(super) fn file(&self, name: &str, extension: &str) -> PathBuf {
        self.path.join(format!("slot-{name}.{extension}"))
    }

    pub(super) fn read_all(&self) -> Result<Vec<(String, Record)>, SlotError> {
        // An earlier process may have died between a rename and its sync. Sync now, so that a crash
        // cannot take back what we are about to read.
        sync_directory(&self.path)?;
        let read = |name: String| {
            let (path, mut bytes) = (self.file(&name, "state"), Vec::new());
            let read = File::open(&path).and_then(|f| f.take(MOST_BYTES).read_to_end(&mut bytes));
            read.map_err(SlotError::io(&path))?;
            decode(&path, &name, &bytes).map(|record| (name, record))
        };
        self.names_with(".state")?.into_iter().map(read).collect()
    }

    /// Removes every spill directory, including those of temporary slots, which nothing else would
    /// clear.
    pub(super) fn clear_all_spills(&self) -> Result<(), SlotError> {
        self.names_with(".spill")?.iter().try_for_each(|name| self.clear_spill(name))
    }

    fn names_with(&self, suffix: &str) -> Result<Vec<String>, SlotError> {
        let entries = fs::read_dir(&self.path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let name = |entry: &fs::DirEntry| {
            Some(
                entry.file_name().to_str()?.strip_prefix("slot-")?.strip_suffix(suffix)?.to_owned(),
            )
        };
        Ok(entries.map_err(SlotError::io(&self.path))?.iter().filter_map(name).collect())
    }

    pub(super) fn write(&self, name: &str, record: &Record) -> Result<(), SlotError> {
        self.replace(name, "state", &encode(name, record))
    }

    /// Replaces one of a slot's files, atomically and durably.
    pub(super) fn replace(
        &self,
        name: &str,
        extension: &str,
        bytes: &[u8],
    ) -> Result<(), SlotError> {
        self.check_lock()?;
        let (temporary, path) = (self.file(name, "tmp"), self.file(name, extension));
        let replaced = if bytes.len() as u64 >= MOST_JOURNAL_BYTES {
            Err(ErrorKind::FileTooLarge.into())
        } else {
            stored::replace(&path, &temporary, bytes)
        };
        replaced.map_err(SlotError::io(&temporary))?;
        sync_directory(&self.path)
    }

    pub(super) fn remove(&self, name: &str) -> Result<(), SlotError> {
        self.clear_spill(name)?;
        // The journal goes last: without its slot it means nothing, but a slot needs its journal.
        ["state", JOURNAL].into_iter().try_for_each(|extension| {
            let path = self.file(name, extension);
            or_absent(fs::remove_file(&path)).map_err(SlotError::io(&path))?;
            sync_directory(&self.path)
        })
    }

    pub(super) fn clear_spill(&self, name: &str) -> Result<(), SlotError> {
        self.check_lock()?;
        let path = self.file(name, "spill");
        or_absent(fs::remove_dir_all(&path)).map_err(SlotError::io(&path))
    }
}

fn or_absent(removed: io::Result<()>) -> io::Result<()> {
    removed.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn sync_directory(path: &Path) -> Result<(), SlotError> {
    stored::sync_directory(path).map_err(SlotError::io(path))
}

fn encode(name: &str, record: &Record) -> Vec<u8> {
    let Record { kind, lost, restart, needed_change, confirmed, feedback, .. } = *record;
    let Record { fork, attachment_fork, token, ref attachment, .. } = *record;
    let flags = [
        (LOST, lost),
        (NEEDS_CHANGE, needed_change.is_some()),
        (HAS_FORK, fork.is_some()),
        (HAS_ATTACHMENT_FORK, attachment_fork.is_some()),
    ];
    let flags = flags.into_iter().map(|(flag, is_set)| flag * u8::from(is_set)).sum();
    let or_zero = |lsn: Option<Lsn>| lsn.unwrap_or_default().get();
    let numbers = [
        restart.get(),
        confirmed.get(),
        or_zero(needed_change),
        feedback.xmin().unwrap_or_default(),
        feedback.catalog_xmin().unwrap_or_default(),
        or_zero(fork),
        or_zero(attachment_fork),
        token,
    ];
    let body = [
        &[u8::from(kind == Kind::Logical), flags, name.len() as u8][..],
        numbers.map(u64::to_be_bytes).as_flattened(),
        name.as_bytes(),
        attachment,
    ]
    .concat();
    stored::seal(MAGIC, VERSION, &body)
}

fn decode(path: &Path, name: &str, bytes: &[u8]) -> Result<Record, SlotError> {
    let damaged = || SlotError::Damaged(path.to_owned());
    match stored::unseal(MAGIC, bytes).ok_or_else(damaged)? {
        // Each version added numbers after those of the one before.
        Unsealed { version: 1, body } => decode_body(name, body, 2).ok_or_else(damaged),
        Unsealed { version: 2, body } => decode_body(name, body, 5).ok_or_else(damaged),
        Unsealed { version: VERSION, body } => decode_body(name, body, 8).ok_or_else(damaged),
        Unsealed { version, .. } => {
            Err(SlotError::UnknownVersion { path: path.to_owned(), version })
        }
    }
}

fn decode_body(name: &str, body: &[u8], stored_numbers: usize) -> Option<Record> {
    let (&[kind, flags, name_bytes], mut rest) = body.split_first_chunk()?;
    let mut numbers = [0; 8];
    for number in &mut numbers[..stored_numbers] {
        let (bytes, after) = rest.split_first_chunk()?;
        (*number, rest) = (u64::from_be_bytes(*bytes), after);
    }
    let [restart, confirmed, needed_change, xmin, catalog_xmin, fork, attachment_fork, token] =
        numbers;
    let position_if = |flag, position| (flags & flag != 0).then_some(Lsn::new(position));
    let (stored_name, attachment) = rest.split_at_checked(name_bytes.into())?;
    (stored_name == name.as_bytes()).then_some(Record {
        kind: *[Kind::Physical, Kind::Logical].get(usize::from(kind))?,
        lost: flags & LOST != 0,
        restart: restart.into(),
        needed_change: position_if(NEEDS_CHANGE, needed_change),
        confirmed: confirmed.into(),
        feedback: Feedback::new(Some(xmin), Some(catalog_xmin)),
        fork: position_if(HAS_FORK, fork),
        token,
        attachment: attachment.into(),
        attachment_fork: position_if(HAS_ATTACHMENT_FORK, attachment_fork),
    })
}
