//! Logs to standard error from a thread of its own. Commits must not wait for whoever reads the
//! log, so if that is closed, full or stalled, lines are lost instead.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use tracing::level_filters::LevelFilter;

const QUEUED_LINES: usize = 1024;

#[derive(Clone)]
pub struct Log(SyncSender<Entry>);

enum Entry {
    Line(Vec<u8>),
    /// This is dropped once the lines before it have been written.
    Marker(SyncSender<()>),
}

impl Log {
    pub fn start(level: LevelFilter) -> Self {
        let (entries, queue) = sync_channel(QUEUED_LINES);
        std::thread::spawn(move || write_out(queue));
        let (log, subscriber) = (Self(entries), tracing_subscriber::fmt().with_target(false));
        let writer = log.clone();
        subscriber.with_max_level(level).with_writer(move || writer.clone()).init();
        log
    }

    pub fn line(&self, line: impl Into<Vec<u8>>) {
        let _ = self.0.try_send(Entry::Line(line.into()));
    }

    /// Gives the last lines a moment to be written.
    pub fn finish(self) {
        let (marker, written) = sync_channel(0);
        let _ = self.0.try_send(Entry::Marker(marker));
        let _ = written.recv_timeout(Duration::from_secs(2));
    }
}

fn write_out(queue: Receiver<Entry>) {
    for entry in queue {
        match entry {
            Entry::Line(line) => _ = io::stderr().write_all(&line),
            Entry::Marker(marker) => drop(marker),
        }
    }
}

/// The subscriber writes each event whole.
impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.line(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
