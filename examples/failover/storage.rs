//! A log in one file, whose records are lines of text.
//!
//! That survives kill -9. To survive a power cut too, records need checksums, since a disk may keep
//! any part of what was not synced.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use syncrep::Lsn;
use syncrep::driver::Log;
use syncrep::failover::{FileStore, Store};

pub struct FileLog {
    file: Arc<Mutex<File>>,
    state: FileStore,
}

impl FileLog {
    pub fn open(directory: &Path) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        // A node that has its state but an empty log would be believed to hold what it has lost.
        let (is_new, mut options) = (!directory.join("state").exists(), File::options());
        let file = options.read(true).write(true).create(is_new).open(directory.join("log"))?;
        // The store syncs the directory whenever it is used, which makes the log's name durable too.
        Ok(Self {
            file: Arc::new(Mutex::new(file)),
            state: FileStore::new(directory.join("state")),
        })
    }

    async fn at<T: Send + 'static>(
        &self,
        position: Lsn,
        work: impl FnOnce(&mut File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let file = Arc::clone(&self.file);
        let work = move || {
            let mut file = file.lock().expect("nothing panics with the file");
            file.seek(SeekFrom::Start(position.get()))?;
            work(&mut file)
        };
        tokio::task::spawn_blocking(work).await?
    }
}

impl Log for FileLog {
    fn state(&self) -> &impl Store {
        &self.state
    }

    async fn end_of_records(&self, known: Lsn) -> io::Result<Lsn> {
        let mut tail = Vec::new();
        let tail = self.at(known, |file| file.read_to_end(&mut tail).map(|_| tail)).await?;
        let whole = tail.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
        Ok(Lsn::new(known.get() + whole as u64))
    }

    async fn append(&self, start: Lsn, data: &[u8]) -> io::Result<()> {
        let data = data.to_vec();
        self.at(start, move |file| file.write_all(&data)).await
    }

    async fn truncate(&self, end: Lsn) -> io::Result<()> {
        self.at(end, move |file| file.set_len(end.get())).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.at(Lsn::ZERO, |file| file.sync_data()).await
    }

    async fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        let mut bytes = vec![0; buffer.len()];
        let bytes = self.at(start, |file| file.read_exact(&mut bytes).map(|()| bytes)).await?;
        buffer.copy_from_slice(&bytes);
        Ok(())
    }
}
