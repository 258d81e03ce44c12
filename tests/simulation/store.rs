//! The cluster's store, as one node reaches it. It is slow, hangs, fails, and acts late.

use std::io;

use support::at_once;
use syncrep::failover::{ClusterRecord, Store};

use crate::counts::Event;
use crate::network::Path;
use crate::world::{Process, State};

impl State {
    pub fn record(&self) -> ClusterRecord {
        at_once(ClusterRecord::load(&self.record)).unwrap()
    }

    pub fn swap_record(&mut self, old: Option<&[u8]>, new: &[u8]) -> bool {
        let is_swapped = at_once(self.record.compare_and_swap(old, new)).unwrap();
        self.term = self.record().term();
        self.wake_all();
        is_swapped
    }
}

pub struct RemoteStore(pub Process);

impl RemoteStore {
    async fn travel(&self) -> io::Result<()> {
        let world = &self.0.world;
        let path = |state: &State| state.machines[self.0.node].to_store.get();
        world.sleep_millis(0..=1).await;
        if path(&world.lock()) == Path::Held {
            world.count(Event::StoreCallsThatHung);
        }
        world.until(|state| path(state) != Path::Held).await;
        if path(&*self.0.lock()?) == Path::Open {
            return Ok(());
        }
        world.sleep_ticks(0..=10).await;
        Err(io::ErrorKind::HostUnreachable.into())
    }
}

impl Store for RemoteStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        self.travel().await?;
        let value = at_once(self.0.world.lock().record.load());
        self.travel().await.and(value)
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        // From here on it may land, even if the caller gives up.
        let swap = (old.map(<[u8]>::to_vec), new.to_vec());
        self.0.lock()?.late_swaps.push(swap.clone());
        self.travel().await?;
        let is_swapped = {
            let mut state = self.0.lock()?;
            if state.chance(|odds| odds.failing_store) {
                state.machines[self.0.node].to_store.strike();
                return Err(io::ErrorKind::TimedOut.into());
            }
            state.late_swaps.retain(|other| *other != swap);
            // As a store does that settles a doubtful swap by reading it back.
            state.swap_record(old, new) || state.record.value().as_deref() == Some(new)
        };
        self.travel().await.map(|()| is_swapped)
    }
}
