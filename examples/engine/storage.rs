//! Does the engine's tasks, and may block. The log is lines in memory: a real one must survive a crash.

use std::io;
use std::sync::{Arc, Mutex};

use syncrep::Lsn;
use syncrep::engine::{Answer, Stored, Task};
use syncrep::failover::{FileStore, NodeState, Store};

use crate::block_on;

#[derive(Clone)]
pub struct Storage {
    log: Arc<Mutex<Vec<u8>>>,
    state: FileStore,
    record: FileStore,
}

impl Storage {
    pub fn new(state: FileStore, record: FileStore) -> Self {
        Self { log: Arc::default(), state, record }
    }

    pub fn perform(&self, task: Task) -> io::Result<Answer> {
        let store = |stored| if stored == Stored::State { &self.state } else { &self.record };
        let log = || self.log.lock().unwrap();
        match task {
            Task::Load(stored) => return block_on(store(stored).load()).map(Answer::Value),
            Task::Swap { stored, old, new } => {
                return block_on(store(stored).compare_and_swap(old.as_deref(), &new))
                    .map(Answer::Swapped);
            }
            Task::FindStart => return Ok(Answer::Position(Lsn::ZERO)),
            Task::FindEnd(_) => {
                let last_line_end = log().iter().rposition(|&byte| byte == b'\n');
                return Ok(Answer::Position(Lsn::new(last_line_end.map_or(0, |at| at as u64 + 1))));
            }
            Task::Read(start, length) => {
                return Ok(Answer::Bytes(log()[start.get() as usize..][..length].into()));
            }
            Task::Append(_, data) => log().extend(&*data),
            Task::Truncate(end) => log().truncate(end.get() as usize),
            Task::Sync => {}
            Task::Mend(..) | Task::Machine(_) => return Err(io::ErrorKind::Unsupported.into()),
        }
        Ok(Answer::Done)
    }

    pub fn is_whole(&self) -> io::Result<bool> {
        let state = block_on(self.state.load())?.and_then(|bytes| NodeState::decode(&bytes).ok());
        Ok(state.is_some_and(|state| !state.is_rebuilding()))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.log.lock().unwrap()).into()
    }
}
