//! How values are stored and sent. docs/formats.md gives the layouts.

use super::{History, Term};
use crate::limits;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::stored::{self, Unsealed};

/// The version of each format so far.
pub(crate) const VERSION: u32 = 1;

/// Bytes that were stored or sent cannot be read. Nothing has been changed on their account.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// They are damaged, or are something else altogether.
    #[error("the {0} is damaged, or is not one")]
    Damaged(&'static str),
    /// They come from a later release.
    #[error("the {what} has format version {version}, which needs a later release")]
    #[non_exhaustive]
    UnknownVersion {
        /// What they are.
        what: &'static str,
        /// The version of their format.
        version: u32,
    },
    /// There are more than [`limits::ENCODED_BYTES`].
    #[error("the {0} is larger than the limit of {limit} bytes, or is not one", limit = limits::ENCODED_BYTES)]
    TooLarge(&'static str),
}

/// A value with one encoding, which says where it ends.
pub(crate) trait Field: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Takes it off the front of `input`, or returns `None` if no valid one is there.
    fn take(input: &mut &[u8]) -> Option<Self>;

    fn from_whole(mut input: &[u8]) -> Option<Self> {
        Self::take(&mut input).filter(|_| input.is_empty())
    }
}

/// Encodes a struct as these fields, in this order.
macro_rules! fields {
    ($type:ty { $($field:ident),+ }) => {
        impl $crate::failover::codec::Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::failover::codec::Field::put(&self.$field, out);)+
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::failover::codec::Field::take(input)?),+ })
            }
        }
    };
}
pub(crate) use fields;

/// A value that is stored by itself.
pub(super) trait Stored: Field {
    const MAGIC: &[u8; 8];
    const WHAT: &str;

    fn seal(&self) -> Vec<u8> {
        let mut body = Vec::new();
        self.put(&mut body);
        stored::seal(Self::MAGIC, VERSION, &body)
    }

    fn unseal(bytes: &[u8]) -> Result<Self, FormatError> {
        if bytes.len() > limits::ENCODED_BYTES {
            return Err(FormatError::TooLarge(Self::WHAT));
        }
        let damaged = FormatError::Damaged(Self::WHAT);
        match stored::unseal(Self::MAGIC, bytes) {
            Some(Unsealed { version: VERSION, body }) => Self::from_whole(body).ok_or(damaged),
            Some(Unsealed { version, .. }) => {
                Err(FormatError::UnknownVersion { what: Self::WHAT, version })
            }
            None => Err(damaged),
        }
    }
}

fn take_array<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    let (bytes, rest) = input.split_first_chunk()?;
    *input = rest;
    Some(*bytes)
}

/// Every length is far below 2³², by the limits.
fn put_length(length: usize, out: &mut Vec<u8>) {
    out.extend((length as u32).to_be_bytes());
}

fn take_length(input: &mut &[u8]) -> Option<usize> {
    take_array(input).map(|bytes| u32::from_be_bytes(bytes) as usize)
}

/// Room is taken only for the items that are really there, whatever the length says.
pub(super) fn take_list<T: Field>(input: &mut &[u8], most: usize) -> Option<Vec<T>> {
    let length = take_length(input).filter(|&length| length <= most)?;
    (0..length).map(|_| T::take(input)).collect()
}

pub(super) fn put_list<T: Field>(items: &[T], out: &mut Vec<u8>) {
    put_length(items.len(), out);
    items.iter().for_each(|item| item.put(out));
}

impl Field for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        take_array(input).filter(|&[byte]| byte <= 1).map(|[byte]| byte == 1)
    }
}

impl Field for u64 {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend(self.to_be_bytes());
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        take_array(input).map(Self::from_be_bytes)
    }
}

impl Field for Lsn {
    fn put(&self, out: &mut Vec<u8>) {
        self.get().put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        u64::take(input).map(Self::new)
    }
}

impl Field for Term {
    fn put(&self, out: &mut Vec<u8>) {
        self.get().put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        u64::take(input).map(Self::new)
    }
}

impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_length(self.len(), out);
        out.extend(self.as_bytes());
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let length = take_length(input)?;
        let (text, rest) = input.split_at_checked(length)?;
        *input = rest;
        Self::from_utf8(text.to_vec()).ok()
    }
}

impl Field for Policy {
    fn put(&self, out: &mut Vec<u8>) {
        self.to_string().put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        String::take(input)?.parse().ok()
    }
}

impl Field for History {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(&self.iter().collect::<Vec<_>>(), out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Self::from_terms(take_list(input, limits::HISTORY_TERMS)?)
    }
}

impl<A: Field, B: Field> Field for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Some((A::take(input)?, B::take(input)?))
    }
}

impl<T: Field> Field for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|value| value.put(out));
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        if bool::take(input)? { T::take(input).map(Some) } else { Some(None) }
    }
}
