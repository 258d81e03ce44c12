use std::io;
use syncrep::{Lsn, driver::StateMachine};
use tokio::io::{AsyncBufRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Counts the bytes of all records.
#[derive(Default)]
struct Counter(u64);

impl StateMachine for Counter {
    type Output = u64;

    async fn apply(&mut self, _end: Lsn, record: &[u8]) -> io::Result<u64> {
        self.0 += record.len() as u64;
        Ok(self.0)
    }
    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let count = self.0;
        async move { out.write_u64(count).await }
    }
    async fn load_base(
        &mut self,
        _position: Lsn,
        mut base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        base.read_u64().await.map(|count| self.0 = count)
    }
}
