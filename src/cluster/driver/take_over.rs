//! A failover to this node, and the upkeep of the cluster record for the term that follows.
//!
//! 1. Raise the term in the cluster record.
//! 2. Ask all nodes at once to promise that term, until enough have reported their logs.
//! 3. Fetch the best log, unless it is ours.
//! 4. Have the writer task begin the term, and store our policy in the record.
//!
//! Any step may fail or be dropped. The cluster may then be without a primary until the next
//! attempt, which has a higher term, but no confirmed commit is lost.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::connection::Connection;
use super::leader::PolicyRequest;
use super::writer::{Command, NewTerm};
use super::{Error, Leader, Log, Node, within};
use crate::failover::{Choice, Failover, Fence, Publishes, RecordError, Report, Store};
use crate::primary::Primary;
use crate::protocol::Message;
use crate::receiver::Disconnect;

impl<L: Log, S: Store + 'static> Node<L, S> {
    /// Makes this node the primary, in a new term, with every commit that was ever confirmed. That
    /// is also how a cluster gets its first primary, and how one that has restarted goes on.
    ///
    /// It fences the other nodes side by side, and goes on as soon as enough have answered. If one
    /// of them has a better log, it fetches that. So any node may take over; a member that may not
    /// lead is one on which this is never called. The policy is the one that was stored last.
    ///
    /// If the old primary has answered but too few standbys have, they get a tenth of the
    /// [timeout](super::Config::timeout) to do so.
    ///
    /// `dial` connects to a node, given its name in ASCII lower case.
    ///
    /// # Errors
    ///
    /// If too few nodes can be fenced, another failover overtakes this one, or the store or a fetch
    /// fails. **The old primary may be deposed all the same**, as it may if the future is dropped.
    /// So try again, here or on another node, until one has taken over.
    pub async fn take_over<C, F>(&self, dial: impl Fn(String) -> F) -> Result<Leader, Error>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
    {
        let _alone = self.shared.taking_over.lock().await;
        let (store, timeout) = (&self.shared.store, self.shared.config.timeout);
        // A node that cannot lead, or has the wrong record, must not depose anybody.
        self.ask(Command::Ping).await?;
        self.load_record().await?;

        let failover = within(timeout, Failover::begin(store)).await?;
        let policy = failover.record().policy().clone();
        let choice = self.fence_and_choose(failover, &dial).await?;
        if let Some(source) = choice.source() {
            let stream = within(timeout, dial(source.to_ascii_lowercase())).await;
            let connection =
                Connection::new(stream.map_err(|error| Error::from(error).with_peer(source))?);
            match self.ask(|ended| Command::Fetch(connection, choice.clone(), ended)).await? {
                Error::Receiver(Disconnect::Fetched) => {}
                error => return Err(error.with_peer(source)),
            }
        }
        let NewTerm { mandate, leader, policies } =
            self.ask(|answer| Command::Lead(choice, policy, answer)).await??;
        let primary =
            within(timeout, Primary::take_office(mandate, store.clone(), Publishes::AfterSync))
                .await?;
        tokio::spawn(keep_record(primary, policies, self.commands.downgrade(), timeout));
        // The last term's handle is dropped only once the view is unlocked.
        drop(self.shared.change_view(|view| view.leader.replace(leader.clone())));
        Ok(leader)
    }

    async fn fence_and_choose<C, F>(
        &self,
        mut failover: Failover,
        dial: impl Fn(String) -> F,
    ) -> Result<Choice, Error>
    where
        C: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = io::Result<C>> + Send + 'static,
    {
        let (me, timeout) = (self.state().name, self.shared.config.timeout);
        let mut requests = JoinSet::new();
        for node in failover.nodes().into_iter().filter(|node| !node.eq_ignore_ascii_case(&me)) {
            let report = within(timeout, ask_to_promise(dial(node.clone()), failover.fence()));
            requests.spawn(async move { (node, report.await) });
        }
        failover.add(self.ask(|answer| Command::Fence(failover.fence(), answer)).await??);

        let (mut failures, mut end_of_grace) = (Vec::new(), None);
        while !failover.has_enough_standbys() {
            let joined = if failover.check().is_ok() {
                // The old primary's report is enough, but its log may be damaged without its
                // knowing. So give the standbys a moment.
                let end = *end_of_grace.get_or_insert_with(|| Instant::now() + timeout / 10);
                tokio::time::timeout_at(end, requests.join_next()).await.unwrap_or(None)
            } else {
                requests.join_next().await
            };
            let Some(joined) = joined else { break };
            let (node, report) = joined.map_err(io::Error::other)?;
            match report.map(|report| failover.add(report)) {
                Ok(true) => {}
                Ok(false) => failures.push(Error::from(Disconnect::Unexpected).with_peer(&node)),
                Err(error) => failures.push(error.with_peer(&node)),
            }
        }
        // The old primary and its standbys may be among the rest, and should hear of the term too.
        requests.detach_all();
        failover.decide(|node| node == me).map_err(|refusal| Error::Refused { refusal, failures })
    }
}

async fn ask_to_promise<C>(
    dialled: impl Future<Output = io::Result<C>>,
    fence: Fence,
) -> Result<Report, Error>
where
    C: AsyncRead + AsyncWrite + Send + 'static,
{
    let mut connection = Connection::new(dialled.await?);
    connection.send(&Message::Fence(fence)).await?;
    match connection.receive().await? {
        Message::Report(report) => Ok(report),
        Message::Refused(reason) => Err(Disconnect::Refused(reason).into()),
        _ => Err(Disconnect::Unexpected.into()),
    }
}

/// Stores the primary's policies, and checks that it has not been deposed. This has a task of its
/// own, so that a slow store holds up no commit.
async fn keep_record<S: Store>(
    mut primary: Primary<S>,
    mut policies: mpsc::Receiver<PolicyRequest>,
    writer: mpsc::WeakSender<Command>,
    timeout: Duration,
) {
    let rep = primary.rep().clone();
    loop {
        let was_established = rep.is_established();
        match within(timeout, primary.maintain()).await {
            Err(RecordError::Deposed(term)) => {
                if let Some(writer) = writer.upgrade() {
                    let _ = writer.send(Command::Promise(term)).await;
                }
            }
            #[cfg(feature = "tracing")]
            Err(error) => {
                let log = rep.name().map(tracing::field::debug);
                tracing::warn!(log, %error, "the cluster record could not be checked");
            }
            _ => {}
        }
        tokio::select! {
            biased;
            () = rep.closed() => return,
            Some((policy, answer)) = policies.recv() => {
                let _ = answer.send(within(timeout, primary.set_policy(policy)).await.map_err(Error::from));
            }
            Ok(_) = rep.wait_established(), if !was_established => {}
            () = tokio::time::sleep(timeout / 2) => {}
        }
    }
}
