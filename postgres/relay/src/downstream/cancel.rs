//! The keys with which a client can cancel its command from another connection.
//!
//! A key has a "process id" too. A standby names its temporary slot after that, so no two may be
//! alike.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use pgwire::messages::cancel::CancelRequest;
use pgwire::messages::startup::{BackendKeyData, SecretKey};
use tokio::sync::Notify;

#[derive(Default)]
pub struct Keys(Mutex<Issued>);

#[derive(Default)]
struct Issued {
    last_id: i32,
    by_id: BTreeMap<i32, (i32, Arc<Notify>)>,
}

pub struct Key<'a> {
    keys: &'a Keys,
    id: i32,
    secret: i32,
    cancelled: Arc<Notify>,
}

impl Keys {
    pub fn issue(&self) -> Result<Key<'_>> {
        let mut secret = [0; 4];
        openssl::rand::rand_bytes(&mut secret)?;
        let (secret, cancelled, mut issued) =
            (i32::from_ne_bytes(secret), Arc::default(), self.0.lock());
        let mut id = issued.last_id % i32::MAX + 1;
        while issued.by_id.contains_key(&id) {
            id = id % i32::MAX + 1;
        }
        issued.last_id = id;
        issued.by_id.insert(id, (secret, Arc::clone(&cancelled)));
        Ok(Key { keys: self, id, secret, cancelled })
    }

    pub fn cancel(&self, request: &CancelRequest) {
        if let Some((secret, cancelled)) = self.0.lock().by_id.get(&request.pid)
            && request.secret_key.as_i32() == Some(*secret)
        {
            cancelled.notify_waiters();
        }
    }
}

impl Key<'_> {
    pub fn message(&self) -> BackendKeyData {
        BackendKeyData::new(self.id, SecretKey::I32(self.secret))
    }

    /// Only requests that come while this is awaited count.
    pub async fn cancelled(&self) {
        self.cancelled.notified().await;
    }
}

impl Drop for Key<'_> {
    fn drop(&mut self) {
        self.keys.0.lock().by_id.remove(&self.id);
    }
}
