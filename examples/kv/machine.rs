//! The state machine: a map of text. A record is `KEY VALUE`.

use std::collections::BTreeMap;
use std::io;

use syncrep::Lsn;
use syncrep::driver::StateMachine;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt};

#[derive(Default)]
pub struct Kv(BTreeMap<String, String>);

impl Kv {
    pub fn get(&self, key: &str) -> String {
        self.0.get(key).cloned().unwrap_or_default()
    }

    fn put(&mut self, pair: &str) {
        let (key, value) = pair.split_once(' ').unwrap_or((pair, ""));
        self.0.insert(key.into(), value.into());
    }
}

impl StateMachine for Kv {
    type Output = ();

    async fn apply(&mut self, _: Lsn, record: &[u8]) -> io::Result<()> {
        self.put(&String::from_utf8_lossy(record));
        Ok(())
    }

    fn write_base(
        &self,
        mut out: impl AsyncWrite + Send + Unpin + 'static,
    ) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let base = String::from_iter(self.0.iter().map(|(key, value)| format!("{key} {value}\n")));
        async move { out.write_all(base.as_bytes()).await }
    }

    async fn load_base(
        &mut self,
        _: Lsn,
        base: impl AsyncBufRead + Send + Unpin,
    ) -> io::Result<()> {
        self.0.clear();
        let mut pairs = base.split(b'\n');
        while let Some(pair) = pairs.next_segment().await? {
            self.put(&String::from_utf8_lossy(&pair));
        }
        Ok(())
    }
}
