//! Bounds the tasks that anybody can make a node start, just by connecting to it.

use std::collections::VecDeque;

use tokio::task::AbortHandle;

const MOST_TASKS: usize = 256;

/// It aborts the oldest task to make room, so that connections which stay silent cannot keep a peer out.
#[derive(Default)]
pub(super) struct LatestTasks(VecDeque<AbortHandle>);

impl LatestTasks {
    pub(super) fn add(&mut self, task: AbortHandle) {
        self.0.retain(|task| !task.is_finished());
        if self.0.len() == MOST_TASKS {
            self.0.pop_front().inspect(AbortHandle::abort);
        }
        self.0.push_back(task);
    }
}
