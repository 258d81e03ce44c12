use std::{io, sync::Mutex};
use syncrep::failover::{FileStore, Store};
use syncrep::{Lsn, driver::Log};

/// Each record is a line. This is only for trying things out: a real log must survive a crash.
struct MemoryLog {
    bytes: Mutex<Vec<u8>>,
    state: FileStore,
}

impl Log for MemoryLog {
    fn state(&self) -> &impl Store {
        &self.state
    }
    async fn end_of_records(&self, _known: Lsn) -> io::Result<Lsn> {
        let last_line_end = self.bytes.lock().unwrap().iter().rposition(|&byte| byte == b'\n');
        Ok(Lsn::new(last_line_end.map_or(0, |at| at as u64 + 1)))
    }
    async fn append(&self, _start: Lsn, data: &[u8]) -> io::Result<()> {
        self.bytes.lock().unwrap().extend(data);
        Ok(())
    }
    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.bytes.lock().unwrap().truncate(end.get() as usize);
        Ok(())
    }
    async fn sync(&self) -> io::Result<()> {
        Ok(())
    }
    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        buffer.copy_from_slice(&self.bytes.lock().unwrap()[start.get() as usize..][..buffer.len()]);
        Ok(())
    }
}
