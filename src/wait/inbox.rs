//! A lock-free stack of new waiters, and the role of the one thread that may empty it.
//!
//! The top of the stack and the role share a word, and everyone *writes* that word: a waiter to
//! push, a releaser to ask for a drain. That settles their race without a fence. If the releaser
//! writes later, the drain sees the waiter. If the waiter does, it sees the releaser's marks.

#![allow(unsafe_code)]

use std::ptr;

use super::node::{Chain, Entry, Node};
use crate::sync::{AtomicPtr, Ordering, UnsafeCell};

/// A thread holds the draining role.
const HELD: usize = 1;
/// A drain was asked for since the holder's pass began, so the holder owes another.
const AGAIN: usize = 2;
/// The last pass left waiters in the backlog.
const BACKLOG: usize = 4;
const FLAGS: usize = HELD | AGAIN | BACKLOG;

const _: () = assert!(align_of::<Node>() > FLAGS);

#[derive(Debug)]
pub(super) struct Inbox<B> {
    word: AtomicPtr<Node>,
    /// Belongs to the holder of the role.
    backlog: UnsafeCell<B>,
}

// SAFETY: the role gives the backlog to one thread at a time, as a mutex would.
unsafe impl<B: Send> Sync for Inbox<B> {}

fn flags(word: *mut Node) -> usize {
    word.addr() & FLAGS
}

fn top(word: *mut Node) -> *mut Node {
    word.map_addr(|address| address & !FLAGS)
}

fn with_flags(word: *mut Node, flags: usize) -> *mut Node {
    word.map_addr(|address| address | flags)
}

impl<B> Inbox<B> {
    pub(super) fn new(backlog: B) -> Self {
        Self { word: AtomicPtr::new(ptr::null_mut()), backlog: UnsafeCell::new(backlog) }
    }

    /// Replaces the word, even with an equal one, and returns the old one.
    #[inline]
    fn update(&self, mut new: impl FnMut(*mut Node) -> *mut Node) -> *mut Node {
        // Each update pairs with all later ones. That hands pushed nodes and raised marks to the
        // holder, raised marks to later pushers, and the backlog to the next holder. Relaxed reads
        // are only guesses at what to compare with.
        let word = &self.word;
        let updated = word.fetch_update(Ordering::AcqRel, Ordering::Relaxed, |old| Some(new(old)));
        updated.unwrap_or_else(|old| old)
    }

    #[inline]
    pub(super) fn push(&self, entry: Entry) {
        let entry = entry.into_raw();
        self.update(|word| {
            // SAFETY: the entry is not shared until an update succeeds, after this last call.
            unsafe { Entry::link(entry, top(word)) };
            with_flags(entry, flags(word))
        });
    }

    /// Has `pass` run on the backlog and the new arrivals: here, or else by the role's holder.
    /// It never waits. `pass` returns whether any waiters are left, and must not panic.
    #[inline]
    pub(super) fn drain(&self, mut pass: impl FnMut(&mut B, Chain) -> bool) {
        let held = with_flags(ptr::null_mut(), HELD);
        let mut taken = self.update(|word| match flags(word) & HELD {
            HELD => with_flags(word, AGAIN),
            _ if word.is_null() => word,
            _ => held,
        });
        if flags(taken) & HELD != 0 || taken.is_null() {
            return;
        }
        loop {
            // SAFETY: our update took these entries off the stack, where `push` had linked them.
            let arrivals = unsafe { Chain::from_raw(top(taken)) };
            // SAFETY: we hold the role.
            let left = (self.backlog).with_mut(|backlog| pass(unsafe { &mut *backlog }, arrivals));
            taken = self.update(|word| match flags(word) & AGAIN {
                AGAIN => held,
                _ => with_flags(top(word), if left { BACKLOG } else { 0 }),
            });
            if flags(taken) & AGAIN == 0 {
                return;
            }
        }
    }
}

impl<B> Drop for Inbox<B> {
    fn drop(&mut self) {
        // SAFETY: `&mut self` rules out pushers and holders, so the stack is ours.
        // Relaxed: whatever gave us `&mut self` is ordered after them all.
        drop(unsafe { Chain::from_raw(top(self.word.load(Ordering::Relaxed))) });
    }
}
