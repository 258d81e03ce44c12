//! The state machine of the benchmark: a table in memory, and perhaps a large file that never changes.

use std::io;
use std::path::PathBuf;

use syncrep::Lsn;
use syncrep::driver::StateMachine;
use tokio::fs::File;
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

const TABLE_BYTES: usize = 1 << 20;
pub const BUFFER_BYTES: usize = 1 << 20;

pub struct Image {
    /// Each record overwrites some of it.
    table: Vec<u8>,
    end: Lsn,
    /// With this, it has a disk of its own: the file, and its table and position beside that.
    file: Option<PathBuf>,
}

impl Image {
    pub fn new(file: Option<PathBuf>) -> Self {
        Self { table: vec![0; TABLE_BYTES], end: Lsn::ZERO, file }
    }
}

impl StateMachine for Image {
    type Output = ();

    async fn apply(&mut self, end: Lsn, record: &[u8]) -> io::Result<()> {
        self.table[end.get() as usize % (TABLE_BYTES - record.len())..][..record.len()]
            .copy_from_slice(record);
        self.end = end;
        Ok(())
    }

    /// It pays for the write, though no node that has a file is ever started again.
    async fn durable(&mut self) -> io::Result<Option<Lsn>> {
        let Some(file) = &self.file else { return Ok(None) };
        let mut table = File::create(file.with_extension("table")).await?;
        table.write_all(&self.table).await?;
        table.sync_all().await.map(|()| Some(self.end))
    }

    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let (table, file) = (self.table.clone(), self.file.clone());
        async move {
            out.write_all(&table).await?;
            let Some(file) = file else { return Ok(()) };
            let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(file).await?);
            tokio::io::copy_buf(&mut file, &mut out).await.map(drop)
        }
    }

    async fn load_base(
        &mut self,
        position: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        base.read_exact(&mut self.table).await?;
        self.end = position;
        let Some(file) = &self.file else { return Ok(()) };
        let mut file = File::create(file).await?;
        tokio::io::copy_buf(&mut base, &mut file).await?;
        file.sync_all().await
    }
}
