//! Tokio's clock, and a timer that is cheap to move.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use tokio::time::Sleep;

/// By tokio's clock, which a test or a simulator can control.
pub(super) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// A timer for a deadline that moves with every message. It resets tokio's timer only when that
/// fires, or the deadline comes nearer.
pub(super) struct Timer(Pin<Box<Sleep>>);

impl Timer {
    pub(super) fn new() -> Self {
        Self(Box::pin(tokio::time::sleep_until(tokio::time::Instant::now())))
    }

    pub(super) fn poll_until(
        &mut self,
        deadline: Option<Instant>,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let Some(deadline) = deadline.map(tokio::time::Instant::from_std) else {
            return Poll::Pending;
        };
        if deadline < self.0.deadline() {
            self.0.as_mut().reset(deadline);
        }
        ready!(self.0.as_mut().poll(cx));
        if self.0.deadline() == deadline {
            return Poll::Ready(());
        }
        self.0.as_mut().reset(deadline);
        self.0.as_mut().poll(cx)
    }
}
