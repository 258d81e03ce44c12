//! What is done to a node's files.

use std::fs;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

/// A segment, a base, the head or the state.
fn any_file(directory: &Path) -> io::Result<Option<PathBuf>> {
    let paths =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let is_used = |path: &PathBuf| path.extension().is_none_or(|extension| extension != "spare");
    Ok(fastrand::choice(Vec::from_iter(paths.into_iter().filter(is_used))))
}

/// Returns whether it could. A node that is running may have removed the file meanwhile.
pub fn flip_a_bit(directory: &Path) -> io::Result<bool> {
    let flip = |path: PathBuf| {
        let (bytes, mut file) = (fs::read(&path)?, fs::File::options().write(true).open(&path)?);
        // The zeros after the last frame hold nothing.
        let Some(last) = bytes.iter().rposition(|&byte| byte != 0) else { return Ok(false) };
        let offset = fastrand::usize(..=last);
        file.seek(SeekFrom::Start(offset as u64))?;
        file.write_all(&[bytes[offset] ^ 1 << fastrand::u8(..8)]).map(|()| true)
    };
    match any_file(directory)?.map_or(Ok(false), flip) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome,
    }
}

pub fn remove_a_file(directory: &Path) -> io::Result<()> {
    fs::remove_file(any_file(directory)?.ok_or(io::ErrorKind::NotFound)?)
}
