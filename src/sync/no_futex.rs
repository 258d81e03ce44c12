//! Where there is no futex with bits, a thread blocks on a waker that unparks it, as a feed does.

use std::time::Duration;

#[derive(Debug)]
pub(crate) enum Futex {}

impl Futex {
    #[inline]
    pub(crate) fn new() -> Option<Self> {
        None
    }

    pub(crate) fn wakes(&self) -> u32 {
        match *self {}
    }

    pub(crate) fn sleep(&self, _wakes: u32, _bits: u32, _timeout: Option<Duration>) {
        match *self {}
    }

    pub(crate) fn wake(&self, _bits: u32) {
        match *self {}
    }
}
