//! A log and a store in memory, which never have to wait.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use syncrep::Lsn;
use syncrep::failover::Store;

#[derive(Clone, Debug, Default)]
pub struct MemoryStore(Arc<Mutex<Option<Vec<u8>>>>);

impl MemoryStore {
    pub fn value(&self) -> MutexGuard<'_, Option<Vec<u8>>> {
        self.0.lock().unwrap()
    }
}

impl Store for MemoryStore {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.value().clone())
    }

    async fn compare_and_swap(&self, old: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        let mut value = self.value();
        let is_unchanged = value.as_deref() == old;
        if is_unchanged {
            *value = Some(new.to_vec());
        }
        Ok(is_unchanged)
    }
}

/// Every byte is a record.
#[derive(Clone, Debug, Default)]
pub struct MemoryLog {
    bytes: Arc<Mutex<Vec<u8>>>,
    pub state: MemoryStore,
}

impl MemoryLog {
    pub fn bytes(&self) -> MutexGuard<'_, Vec<u8>> {
        self.bytes.lock().unwrap()
    }
}

impl syncrep::driver::Log for MemoryLog {
    fn state(&self) -> &impl Store {
        &self.state
    }

    async fn end_of_records(&self, _: Lsn) -> io::Result<Lsn> {
        Ok(Lsn::new(self.bytes().len() as u64))
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let mut bytes = self.bytes();
        assert_eq!(start.get(), bytes.len() as u64);
        bytes.extend_from_slice(data);
        Ok(())
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.bytes().truncate(end.get() as usize);
        Ok(())
    }

    async fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        buffer.copy_from_slice(&self.bytes()[start.get() as usize..][..buffer.len()]);
        Ok(())
    }
}
