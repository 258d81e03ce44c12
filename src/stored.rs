//! What the stored formats have in common: their envelope, and how a file is replaced.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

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

/// Returns `None` if the bytes are damaged, or of another format. Every version starts and ends
/// alike, so damage is never mistaken for a later release.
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
        let mut file = File::create(temporary)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(temporary, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(temporary)))
}

/// Creates whatever is missing of an absolute `path`, durably.
pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
    let created: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
    fs::create_dir_all(path)?;
    created.iter().filter_map(|path| path.parent()).try_for_each(sync_directory)
}

pub(crate) fn sync_directory(path: &Path) -> io::Result<()> {
    // Windows cannot open a directory as a file.
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}
