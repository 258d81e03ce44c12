//! The pause between attempts on the upstream, and what is logged of them.

use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::warn;

use crate::exit::NeedsOperator;
use crate::relay::Relay;

#[derive(Default)]
pub struct Retry {
    pause: Duration,
    last_problem: String,
}

impl Retry {
    const SHORTEST: Duration = Duration::from_millis(50);
    /// Commits wait for us once the primary is back, so this stays short.
    const LONGEST: Duration = Duration::from_millis(500);

    /// Makes one attempt, and pauses if it fails. The error is one that needs an operator.
    pub async fn after(
        &mut self,
        attempt: impl Future<Output = Result<()>>,
        relay: &Relay,
    ) -> Result<()> {
        let started = Instant::now();
        let problem = match attempt.await {
            Err(error) if !error.is::<NeedsOperator>() => format!("{error:#}"),
            finished => return finished,
        };
        let had_worked =
            relay.upstream.lock().link.is_ok() && started.elapsed() > 4 * Self::LONGEST;
        if had_worked || problem != self.last_problem {
            warn!("not streaming from the upstream, and trying again: {problem}");
        }
        relay.upstream.lock().link = Err(problem.clone());
        self.last_problem = problem;
        self.pause = if had_worked {
            Self::SHORTEST
        } else {
            (self.pause * 2).clamp(Self::SHORTEST, Self::LONGEST)
        };
        tokio::time::sleep(self.pause).await;
        Ok(())
    }
}
