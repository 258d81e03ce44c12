//! A small file that is replaced whole, and has its value twice.
//!
//! Without the head or the node's state, all the rest of the directory is of no use. So one bad
//! sector should not take either: each copy has pages of its own.

use std::io::{self, ErrorKind};

use super::files::{self, Directory, PAGE_BYTES, invalid};
use super::spare::Spare;
use crate::cluster::failover::FormatError;
use crate::stored::{self, Unsealed};

const VERSION: u32 = 1;
const LENGTH_BYTES: usize = 4;
/// Far more than any copy of ours. It keeps a stray file from being read into memory.
const MOST_COPY_BYTES: u64 = 64 << 20;

pub(super) struct Mirrored {
    pub(super) name: &'static str,
    pub(super) magic: &'static [u8; 8],
}

impl Mirrored {
    /// Returns `None` if the file is missing, or both copies are damaged.
    pub(super) fn load(&self, directory: &dyn Directory) -> io::Result<Option<Vec<u8>>> {
        let file = match directory.open(self.name) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let half = (file.length()? / 2).min(MOST_COPY_BYTES);
        for offset in [0, half] {
            match self.unseal(&files::salvage(&*file, offset, half as usize)?.bytes) {
                Some(Unsealed { version: VERSION, body }) => return Ok(Some(body.to_vec())),
                Some(Unsealed { version, .. }) => {
                    let error = FormatError::UnknownVersion { what: "file", version };
                    return Err(invalid(directory, self.name, error));
                }
                None => {}
            }
        }
        Ok(None)
    }

    fn unseal<'a>(&self, copy: &'a [u8]) -> Option<Unsealed<'a>> {
        let (length, rest) = copy.split_first_chunk::<LENGTH_BYTES>()?;
        stored::unseal(self.magic, rest.get(..u32::from_be_bytes(*length) as usize)?)
    }

    /// After a crash, the file has the old value or the new one.
    pub(super) fn replace(&self, directory: &dyn Directory, value: &[u8]) -> io::Result<()> {
        let sealed = stored::seal(self.magic, VERSION, value);
        let mut copy = [&(sealed.len() as u32).to_be_bytes()[..], &sealed].concat();
        copy.resize(copy.len().next_multiple_of(PAGE_BYTES), 0);
        Spare::empty(directory)?.publish(directory, self.name, &copy.repeat(2))
    }
}
