//! Positions in the write-ahead log.

use std::error::Error;
use std::fmt;
use std::str::FromStr;

use crate::text::excerpt;

/// A position in the write-ahead log, in bytes from its start.
///
/// ```
/// use syncrep::Lsn;
///
/// let lsn: Lsn = "16/B374D848".parse()?;
/// assert_eq!(u64::from(lsn), 0x16_B374_D848);
/// assert_eq!(Lsn::new(255).to_string(), "0/FF");
/// # Ok::<(), syncrep::ParseLsnError>(())
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(u64);

impl Lsn {
    /// The lowest position.
    pub const ZERO: Self = Self(0);

    /// The highest position.
    pub const MAX: Self = Self(u64::MAX);

    /// The position `offset` bytes into the log.
    pub const fn new(offset: u64) -> Self {
        Self(offset)
    }

    /// The number of bytes before this position.
    pub const fn get(self) -> u64 {
        self.0
    }

    /// The position `bytes` further on, or `None` if that is beyond [`MAX`](Self::MAX).
    #[must_use]
    pub const fn checked_add(self, bytes: u64) -> Option<Self> {
        match self.0.checked_add(bytes) {
            Some(offset) => Some(Self(offset)),
            None => None,
        }
    }

    /// How many bytes lie between `earlier` and this position, or `None` if `earlier` is later.
    ///
    /// ```
    /// # use syncrep::Lsn;
    /// assert_eq!(Lsn::new(100).bytes_since(Lsn::new(30)), Some(70));
    /// assert_eq!(Lsn::new(30).bytes_since(Lsn::new(100)), None);
    /// ```
    #[must_use]
    pub const fn bytes_since(self, earlier: Self) -> Option<u64> {
        self.0.checked_sub(earlier.0)
    }
}

impl From<u64> for Lsn {
    fn from(offset: u64) -> Self {
        Self(offset)
    }
}

impl From<Lsn> for u64 {
    fn from(lsn: Lsn) -> Self {
        lsn.0
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{:X}/{:X}", self.0 >> 32, self.0 as u32))
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Lsn {
    type Err = ParseLsnError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        fn half(digits: &str) -> Option<u64> {
            // `from_str_radix` alone would take a sign.
            let plain = digits.len() <= 8 && digits.bytes().all(|b| b.is_ascii_hexdigit());
            u64::from_str_radix(digits, 16).ok().filter(|_| plain)
        }
        text.trim()
            .split_once('/')
            .and_then(|(high, low)| Some(Self(half(high)? << 32 | half(low)?)))
            .ok_or_else(|| ParseLsnError(excerpt(text)))
    }
}

/// The text is not an [`Lsn`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseLsnError(String);

impl fmt::Display for ParseLsnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} is not an LSN: expected two hexadecimal numbers of up to 8 digits, \
             as in 16/B374D848",
            self.0
        )
    }
}

impl Error for ParseLsnError {}
