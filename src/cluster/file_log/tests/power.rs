//! A directory in memory. A power cut keeps any of the blocks and names that were not synced.
//!
//! The simulation uses it too. Names are random, so no choice here depends on their order.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;

use super::{Directory, File};

#[derive(Clone, Copy, PartialEq)]
pub enum Failure {
    Everything,
    /// Of each call that needs room. A write may be made in part.
    NoRoom,
}

#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<State>>);

#[derive(Clone, Default)]
struct State {
    files: Vec<Contents>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    /// Each change and each sync is one.
    steps: u64,
    failure: Option<(u64, Failure)>,
}

#[derive(Clone, Default)]
struct Contents {
    cached: Vec<u8>,
    synced: Vec<u8>,
    /// Where the last write that was synced began, and the one that has yet to be.
    last_write: (usize, Option<usize>),
    bad_sector: Option<usize>,
}

impl State {
    fn step(&mut self, needs_room: bool) -> io::Result<()> {
        self.steps += 1;
        match self.failure.filter(|&(first, _)| self.steps > first) {
            Some((_, Failure::Everything)) => Err(io::Error::other("no power")),
            Some((_, Failure::NoRoom)) if needs_room => Err(ErrorKind::StorageFull.into()),
            _ => Ok(()),
        }
    }
}

impl Disk {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn failing_at(step: u64, failure: Failure) -> Self {
        Self::default().failing_after(step, failure)
    }

    pub fn failing_after(self, steps: u64, failure: Failure) -> Self {
        let first = self.steps() + steps;
        self.state().failure = Some((first, failure));
        self
    }

    pub fn steps(&self) -> u64 {
        self.state().steps
    }

    pub fn has_failed(&self) -> bool {
        let state = self.state();
        state.failure.is_some_and(|(first, _)| state.steps > first)
    }

    pub fn healed(&self) -> Self {
        self.state().failure = None;
        self.clone()
    }

    /// A copy, as it may be found afterwards.
    pub fn after_power_cut(&self, rng: &mut Rng) -> Self {
        let State { mut files, names, synced_names, .. } = self.state().clone();
        // The smallest is less than any disk writes at once.
        let (block, odds) =
            (rng.choice([29, 512, 4096]).unwrap(), rng.choice([0.02, 0.5, 0.98]).unwrap());
        for Contents { cached, synced, last_write, .. } in
            files.iter_mut().filter(|it| it.cached != it.synced)
        {
            last_write.1 = None;
            synced.resize(
                rng.usize(synced.len().min(cached.len())..=synced.len().max(cached.len())),
                0,
            );
            for (old, new) in
                synced.chunks_mut(block).zip(cached.chunks(block)).filter(|_| rng.f64() < odds)
            {
                let bytes = old.len().min(new.len());
                old[..bytes].copy_from_slice(&new[..bytes]);
            }
            cached.clone_from(synced);
        }
        let (mut kept, is_old) =
            (BTreeMap::new(), Vec::from_iter(files.iter().map(|_| rng.bool())));
        // A name that was given to another file has the one or the other.
        let stays = |(name, file): &(String, usize)| is_old[*file] || names.contains_key(name);
        kept.extend(synced_names.into_iter().filter(stays));
        kept.extend(names.into_iter().filter(|&(_, file)| !is_old[file]));
        Self(Arc::new(Mutex::new(State {
            files,
            names: kept.clone(),
            synced_names: kept,
            ..State::default()
        })))
    }

    pub fn segments(&self) -> Vec<String> {
        self.names_ending(".wal")
    }

    /// Oldest first.
    pub fn names_ending(&self, suffix: &str) -> Vec<String> {
        let mut names = Vec::from_iter(self.state().names.clone());
        names.sort_by_key(|&(_, file)| file);
        let mut names = Vec::from_iter(
            names.into_iter().map(|(name, _)| name).filter(|it| it.ends_with(suffix)),
        );
        // A spare may be older than the segment before it.
        if suffix == ".wal" {
            names.sort();
        }
        names
    }

    /// Where the last write that reached the disk began.
    #[allow(dead_code, reason = "only the simulation asks")]
    pub fn last_write(&self, name: &str) -> usize {
        let state = self.state();
        state.files[state.names[name]].last_write.0
    }

    /// Both of these change what is on the disk, with no step and no sync.
    pub fn flip_bit(&self, name: &str, offset: usize) {
        let state = &mut *self.state();
        let Contents { cached, synced, .. } = &mut state.files[state.names[name]];
        for byte in [cached, synced].into_iter().filter_map(|bytes| bytes.get_mut(offset)) {
            *byte ^= 1 << (offset % 8);
        }
    }

    pub fn lose(&self, name: &str) {
        let state = &mut *self.state();
        state.names.remove(name);
        state.synced_names.remove(name);
    }

    /// No read that includes `offset` succeeds any more.
    pub fn spoil_sector(&self, name: &str, offset: usize) {
        let state = &mut *self.state();
        state.files[state.names[name]].bad_sector = Some(offset);
    }

    pub fn bytes_used(&self) -> usize {
        let state = self.state();
        state.names.values().map(|&file| state.files[file].cached.len()).sum()
    }

    pub fn copy(&self) -> Self {
        Self(Arc::new(Mutex::new(self.state().clone())))
    }

    pub fn contents(&self, name: &str) -> Vec<u8> {
        self.open(name).unwrap().read(0, usize::MAX).unwrap()
    }

    pub fn with_flipped_bit(&self, name: &str, offset: usize) -> Self {
        let copy = self.copy();
        copy.flip_bit(name, offset);
        copy
    }
}

impl Directory for Disk {
    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    fn names(&self) -> io::Result<Vec<String>> {
        Ok(self.state().names.keys().cloned().collect())
    }

    fn open(&self, name: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(Open(self.clone(), *self.state().names.get(name).ok_or(ErrorKind::NotFound)?)))
    }

    fn create(&self, name: &str) -> io::Result<Arc<dyn File>> {
        let state = &mut *self.state();
        state.step(true)?;
        state.names.insert(name.into(), state.files.len());
        state.files.push(Contents::default());
        Ok(Arc::new(Open(self.clone(), state.files.len() - 1)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let state = &mut *self.state();
        state.step(true)?;
        let file = state.names.remove(from).ok_or(ErrorKind::NotFound)?;
        if let Some(replaced) = state.names.insert(to.into(), file).filter(|_| to.ends_with(".wal"))
        {
            let mut frames = state.files[replaced].cached.iter().skip(32);
            assert!(frames.all(|&byte| byte == 0), "{to} is replaced");
        }
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let state = &mut *self.state();
        state.step(false).map(|()| _ = state.names.remove(name))
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.state();
        state.step(false).map(|()| state.synced_names = state.names.clone())
    }
}

struct Open(Disk, usize);

impl File for Open {
    fn length(&self) -> io::Result<u64> {
        Ok(self.0.state().files[self.1].cached.len() as u64)
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let state = self.0.state();
        let (file, offset) = (&state.files[self.1], offset as usize);
        if file.bad_sector.is_some_and(|bad| bad >= offset && bad - offset < length) {
            return Err(ErrorKind::InvalidData.into());
        }
        let rest = file.cached.get(offset..).unwrap_or_default();
        Ok(rest[..length.min(rest.len())].to_vec())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let (state, offset) = (&mut *self.0.state(), offset as usize);
        let outcome = state.step(offset + bytes.len() > state.files[self.1].cached.len());
        let bytes = &bytes[..if outcome.is_ok() { bytes.len() } else { bytes.len() / 2 }];
        let Contents { cached, last_write, .. } = &mut state.files[self.1];
        last_write.1 = outcome.is_ok().then_some(offset);
        cached.resize(cached.len().max(offset + bytes.len()), 0);
        cached[offset..][..bytes.len()].copy_from_slice(bytes);
        outcome
    }

    fn shorten(&self, length: u64) -> io::Result<()> {
        let state = &mut *self.0.state();
        state.step(false).map(|()| state.files[self.1].cached.truncate(length as usize))
    }

    fn sync(&self) -> io::Result<()> {
        let state = &mut *self.0.state();
        state.step(false)?;
        let Contents { cached, synced, last_write, .. } = &mut state.files[self.1];
        last_write.0 = last_write.1.take().unwrap_or(last_write.0);
        synced.clone_from(cached);
        Ok(())
    }
}
