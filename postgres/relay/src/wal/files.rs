//! Files that are whole whenever the machine stops, in a directory that one relay has to itself.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};

use crate::exit::NeedsOperator;

const RESERVE: &str = "reserve";
const RESERVE_BYTES: usize = 256 * 1024;

/// Creates the directory if need be, and keeps other relays out of it until the file is dropped.
pub fn lock(directory: &Path) -> Result<File> {
    let open = || {
        if !directory.is_dir() {
            fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
            // A parent that we may write to but not read cannot be synced.
            File::open(directory.join("..")).map_or(Ok(()), |parent| parent.sync_all())?;
        }
        File::open(directory)
    };
    let file = open().map_err(|error| match error.kind() {
        ErrorKind::StorageFull => error.into(),
        _ => NeedsOperator::from_error(error),
    });
    let file = file.with_context(|| format!("cannot open {directory:?}"))?;
    file.try_lock().with_context(|| format!("another relay is using {directory:?}"))?;
    Ok(file)
}

/// Creates or replaces a file, durably.
pub fn replace(
    directory: &Path,
    name: &str,
    parts: impl IntoIterator<Item: AsRef<[u8]>>,
) -> Result<()> {
    replace_with(directory, name, |file| {
        parts.into_iter().try_for_each(|part| file.write_all(part.as_ref()))
    })
}

/// The same, for a file that `write` fills.
pub fn replace_with(
    directory: &Path,
    name: &str,
    write: impl FnOnce(&mut File) -> std::io::Result<()>,
) -> Result<()> {
    // Segments share one temporary name, so that crashes leave at most one of them behind.
    let is_segment = !name.contains('.') && name.len() == 24;
    let temporary =
        directory.join(if is_segment { "incomplete.tmp".into() } else { format!("{name}.tmp") });
    let create = || {
        let mut file = File::create(&temporary)?;
        write(&mut file)?;
        file.sync_all()?;
        fs::rename(&temporary, directory.join(name))?;
        sync_directory(directory)
    };
    // On a full disk, what was written would hold the very room that is needed to free more.
    let created = create().inspect_err(|_| drop(fs::remove_file(&temporary)));
    created.with_context(|| format!("cannot create {:?}", directory.join(name)))
}

pub fn sync_directory(directory: &Path) -> std::io::Result<()> {
    File::open(directory)?.sync_all()
}

pub fn names(directory: &Path) -> Result<Vec<String>> {
    let name =
        |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    fs::read_dir(directory)?.map(name).collect()
}

/// Tries a small `write`. If it fails, this removes a file that is kept only to reserve space, and
/// tries again. WAL can be removed only once the slots have been synced, so that must work on a
/// full disk.
pub fn with_reserve(directory: &Path, write: impl Fn() -> Result<()>) -> Result<()> {
    let reserve = directory.join(RESERVE);
    if write().is_err() {
        let _ = fs::remove_file(reserve);
        return write();
    }
    if !reserve.exists() {
        // If there is no room yet, there may be next time.
        let _ = replace(directory, RESERVE, [vec![0; RESERVE_BYTES]]);
    }
    Ok(())
}
