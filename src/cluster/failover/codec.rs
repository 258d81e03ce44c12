//! How values are stored and sent. docs/formats.md gives the layouts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{History, LogEnd, Term};
use crate::limits;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::stored::{self, Unsealed};

/// The version of a format. Each has the fields of the one before it, and then more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Version {
    One = 1,
    Two = 2,
}

impl Version {
    pub(crate) const LATEST: Self = Self::Two;

    pub(crate) fn new(version: u32, what: &'static str) -> Result<Self, FormatError> {
        let known = [Self::One, Self::Two].into_iter().find(|&known| known as u32 == version);
        known.ok_or(FormatError::UnknownVersion { what, version })
    }
}

/// Stored or received bytes cannot be decoded. Nothing was changed as a result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    /// The bytes are damaged, or are not the kind of value named here.
    #[error("the {0} is damaged, or these bytes are something else")]
    Damaged(&'static str),
    /// The bytes were written by a later release.
    #[error("the {what} has format version {version}, which needs a later release")]
    #[non_exhaustive]
    UnknownVersion {
        /// The kind of value, such as "cluster record".
        what: &'static str,
        /// The format version that was found.
        version: u32,
    },
    /// The value is larger than [`limits::ENCODED_BYTES`].
    #[error("the {0} is larger than the limit of {limit} bytes, or these bytes are something else", limit = limits::ENCODED_BYTES)]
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
        impl $crate::cluster::failover::codec::Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::cluster::failover::codec::Field::put(&self.$field, out);)+
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::cluster::failover::codec::Field::take(input)?),+ })
            }
        }
    };
}
pub(crate) use fields;

/// Defines an enum whose variants each have a word to display, and are encoded by their order.
macro_rules! enumeration {
    ($(#[$about:meta])* pub enum $type:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$doc])* $variant,)+
        }

        impl $type {
            const ALL: &[Self] = &[$(Self::$variant),+];
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $word,)+ })
            }
        }

        impl $crate::cluster::failover::codec::Field for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.push(*self as u8);
            }

            fn take(input: &mut &[u8]) -> Option<Self> {
                let (&tag, rest) = input.split_first()?;
                *input = rest;
                Self::ALL.get(usize::from(tag)).copied()
            }
        }
    };
}
pub(crate) use enumeration;

/// A value with an encoding for each version.
pub(crate) trait Versioned: Sized {
    fn put_as(&self, version: Version, out: &mut Vec<u8>);

    /// Reads all of `input`. The fields that `version` lacks get their defaults.
    fn from_whole_as(version: Version, input: &[u8]) -> Option<Self>;
}

/// Encodes a struct as the fields of version 1, and from version 2 on also the others.
macro_rules! versioned {
    ($type:ty { $($old:ident),+ } and { $($new:ident),+ }) => {
        impl $crate::cluster::failover::codec::Versioned for $type {
            fn put_as(&self, version: $crate::cluster::failover::codec::Version, out: &mut Vec<u8>) {
                use $crate::cluster::failover::codec::{Field, Version};
                $(self.$old.put(out);)+
                if version > Version::One {
                    $(self.$new.put(out);)+
                }
            }

            fn from_whole_as(
                version: $crate::cluster::failover::codec::Version,
                mut input: &[u8],
            ) -> Option<Self> {
                use $crate::cluster::failover::codec::{Field, Version};
                let is_old = version == Version::One;
                let value = Self {
                    $($old: Field::take(&mut input)?,)+
                    $($new: if is_old { Default::default() } else { Field::take(&mut input)? },)+
                };
                input.is_empty().then_some(value)
            }
        }
    };
}
pub(crate) use versioned;

/// A value that is stored by itself.
pub(super) trait Stored: Versioned {
    const MAGIC: &[u8; 8];
    const WHAT: &str;

    fn seal(&self, version: Version) -> Vec<u8> {
        let mut body = Vec::new();
        self.put_as(version, &mut body);
        stored::seal(Self::MAGIC, version as u32, &body)
    }

    fn unseal(bytes: &[u8]) -> Result<Self, FormatError> {
        if bytes.len() > limits::ENCODED_BYTES {
            return Err(FormatError::TooLarge(Self::WHAT));
        }
        let damaged = || FormatError::Damaged(Self::WHAT);
        let Unsealed { version, body } = stored::unseal(Self::MAGIC, bytes).ok_or_else(damaged)?;
        Self::from_whole_as(Version::new(version, Self::WHAT)?, body).ok_or_else(damaged)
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

/// Allocates only for the items that are really there, so a false length cannot exhaust memory.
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

fn put_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    put_length(bytes.len(), out);
    out.extend(bytes);
}

fn take_bytes<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_length(input)?;
    let (bytes, rest) = input.split_at_checked(length)?;
    *input = rest;
    Some(bytes)
}

impl Field for Arc<[u8]> {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self, out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        take_bytes(input).map(Self::from)
    }
}

impl Field for String {
    fn put(&self, out: &mut Vec<u8>) {
        put_bytes(self.as_bytes(), out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        std::str::from_utf8(take_bytes(input)?).ok().map(Self::from)
    }
}

impl<T: Field + Clone> Field for BTreeMap<String, T> {
    fn put(&self, out: &mut Vec<u8>) {
        Vec::from_iter(self.clone()).put(out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        Vec::take(input).map(Self::from_iter)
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

fields!(LogEnd { last_term, flushed });

impl<T: Field> Field for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        put_list(self, out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        take_list(input, usize::MAX)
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
