//! All that a node decides, in every role, as a state machine with no I/O, clock or runtime.
//!
//! The host calls [`Engine::poll`] in a loop, and begins each [`Action`]. When an action ends, the host
//! gives the engine an [`Event`]. The event may come at any later time, or never: the engine goes on
//! answering its peers and failing its waiters while a disk or a store hangs. With the `tokio` feature,
//! `driver::Node` is such a host. `examples/engine/host.rs` is a host that uses plain threads.
//!
//! Commits do not pass through here. A [`Leader`] queues them from any thread, and wakes the host.
//!
//! ```
//! use std::{task::Waker, time::Instant};
//! use syncrep::driver::Config;
//! use syncrep::engine::{Action, Answer, Engine, Event, Stored, Task};
//! # use syncrep::failover::{ClusterRecord, FileStore, Store};
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let directory = tempfile::tempdir()?;
//! # let store = FileStore::new(directory.path().join("cluster"));
//! # ClusterRecord::create(&store, "orders", "a".parse()?).await?;
//! # let mut record = store.load().await?;
//!
//! // A cluster of one, with an empty log, on a disk that answers at once.
//! let mut engine = Engine::new("a", Config::default(), Instant::now())?;
//! let (request, mut state) = (engine.take_over(), None);
//! let leader = loop {
//!     let (call, task) = match engine.poll(Instant::now(), Waker::noop()) {
//!         Action::Call(call, task) => (call, task),
//!         Action::Finished(finished, outcome) if finished == request => break outcome?,
//!         _ => continue,
//!     };
//!     let answer = match task {
//!         Task::Load(Stored::State) => Answer::Value(state.clone()),
//!         Task::Load(Stored::Record) => Answer::Value(record.clone()),
//!         Task::Swap { stored, new, .. } => {
//!             *(if stored == Stored::State { &mut state } else { &mut record }) = Some(new);
//!             Answer::Swapped(true)
//!         }
//!         Task::FindStart | Task::FindEnd(_) => Answer::Position(syncrep::Lsn::ZERO),
//!         _ => Answer::Done,
//!     };
//!     engine.handle(Event::Answered(call, Ok(answer)), Instant::now());
//! };
//! assert_eq!(leader.unwrap().term().get(), 2);
//! # Ok(()) }
//! ```

// An event only records what has happened. Once its actions have run out, the engine gives each of its
// parts a turn. A part looks at how things stand, not at what has changed, so an extra turn does no harm. A
// part that changes what an earlier part must act on asks for another round.

mod action;
mod applier;
mod autopilot;
mod barriers;
mod base_receiver;
mod base_sender;
mod caller;
mod candidate;
mod canvass;
mod checkpointer;
mod contact;
mod disk;
mod election;
mod follow;
mod hand_on;
mod hand_over;
mod journal;
mod links;
mod loan;
mod local;
mod machine;
mod mender;
mod opening;
mod outside;
mod primary;
mod reader;
mod recent;
mod record;
mod rehearsal;
mod repair;
mod replica;
#[cfg(test)]
mod rig;
mod roles;
mod scrub;
mod trimmer;
mod upstream;
mod watch;

use std::ops::Range;
use std::task::{Poll, Waker};
use std::time::Instant;

pub use self::action::{Action, Answer, Call, Event, Link, MachineTask, Request, Stored, Task};
use self::caller::Caller;
use self::candidate::Goal;
use self::local::Local;
use self::machine::Unopened;
use self::opening::Opening;
use self::outside::{Deadline, Outside};
use self::roles::Roles;
use super::config::Config;
use super::error::Error;
use super::failover::NodeState;
use super::failover::codec::Version;
use super::leader::Leader;
pub use super::shared_bytes::SharedBytes;
use super::status::ClusterStatus;
use crate::lsn::Lsn;

/// One node of a cluster. See the [module](self).
///
/// It starts as a standby, even if it was the primary when it last ran. Dropping it ends its term.
#[derive(Debug)]
pub struct Engine {
    outside: Outside,
    /// One of these two is there, unless the node never opened.
    opening: Option<Opening>,
    local: Option<Local>,
    roles: Roles,
    stop: Option<Stop>,
}

#[derive(Debug)]
struct Stop {
    why: Error,
    /// Whether the disk can still be trusted with the node's last marks.
    may_store: bool,
    deadline: Deadline,
    is_complete: bool,
}

impl Engine {
    /// Begins to open the node called `name`. If the log has no stored state, the node is new, and cannot
    /// open without reading the cluster record. Only one engine may have a log open at a time.
    ///
    /// Until it has [opened](Action::Opened) it does not change the log, and may just be dropped.
    ///
    /// # Errors
    ///
    /// If an option is out of range.
    pub fn new(name: &str, config: Config, now: Instant) -> Result<Self, Error> {
        Self::open(name, None, config, now)
    }

    /// Like [`new`](Self::new), for a host with a state machine. The engine then also applies, trims
    /// and seeds, through [`MachineTask`]s.
    ///
    /// `durable` is how far a machine with a disk of its own has durably applied the log, and the machine's
    /// state must be exactly at that position. For an in-memory machine, which must be empty, pass `None`.
    ///
    /// # Errors
    ///
    /// If an option is out of range.
    pub fn with_machine(
        name: &str,
        durable: Option<Lsn>,
        config: Config,
        now: Instant,
    ) -> Result<Self, Error> {
        Self::open(name, Some(Unopened { persisted: durable }), config, now)
    }

    fn open(
        name: &str,
        machine: Option<Unopened>,
        config: Config,
        now: Instant,
    ) -> Result<Self, Error> {
        config.check(machine.is_some())?;
        let mut outside = Outside::new(config, now);
        let opening = Some(Opening::new(name, machine, &mut outside));
        Ok(Self { outside, opening, local: None, roles: Roles::default(), stop: None })
    }

    /// Runs the node with automatic failover: it follows the primary, and takes over if the primary is lost
    /// or [hands over](Self::hand_over) to it. The request finishes only if the node stops, or a later
    /// `run` or `follow` replaces it. Every dial for following or taking over carries this request.
    pub fn run(&mut self) -> Request {
        self.request(|roles, outside, request| roles.run(outside, request))
    }

    /// For a host that decides on failovers itself. The node follows the primary over one connection, and
    /// the request finishes with the reason why the connection ended. Call this again, after a short pause,
    /// for as long as the node runs. It replaces an earlier `run` or `follow`.
    ///
    /// While this node is the primary, or is taking over, the request waits. While the store is down, the
    /// node follows the last primary that it knew of.
    pub fn follow(&mut self) -> Request {
        self.request(|roles, outside, request| roles.follow(outside, request))
    }

    /// Makes this node the primary, in a new term, with every commit that was ever confirmed. This is also
    /// how a new or restarted cluster gets a primary.
    ///
    /// The node first runs a [pre-vote](Self::check_take_over). After a failure past the pre-vote, the old
    /// primary may already be deposed.
    pub fn take_over(&mut self) -> Request {
        self.request(|roles, _, request| roles.stand(request, Goal::Lead))
    }

    /// A pre-vote: checks whether a [take-over](Self::take_over) could succeed now, without deposing the
    /// primary. This node's disk, the store and enough other nodes must answer, and the best of their logs
    /// must be readable.
    pub fn check_take_over(&mut self) -> Request {
        self.request(|roles, _, request| roles.stand(request, Goal::Check))
    }

    /// On the primary: makes the node called `successor` the primary, with no commit left in doubt. The
    /// successor must be under [`run`](Self::run). The request finishes once this node follows the
    /// successor.
    pub fn hand_over(&mut self, successor: &str) -> Request {
        self.request(|roles, _, request| roles.hand_over(request, successor))
    }

    /// Asks for a position that covers every commit which any node has acknowledged so far. The engine
    /// gives [`Action::Readable`] once the state machine has applied that far or, with no state machine,
    /// once this node's log is confirmed that far. A read is then linearizable. The request fails after the
    /// timeout.
    ///
    /// It writes nothing, and trusts no clock. One barrier may serve all the reads that began before it.
    pub fn read_barrier(&mut self, now: Instant) -> Request {
        let request = self.request(|_, _, _| {});
        match &mut self.local {
            _ if self.stop.is_some() => {}
            Some(local) if local.state().version() > Version::One => {
                local.barriers.push(request, now)
            }
            Some(_) => self.outside.finish(request, Err(Error::NotUpgraded)),
            None => {
                self.outside.finish(request, Err(Error::ReadTimedOut("the node has not opened")))
            }
        }
        request
    }

    /// Reads the part of `range` that is in the durable log, to find and repair any damage there. The
    /// request finishes at the first error.
    pub fn scrub(&mut self, range: Range<Lsn>) -> Request {
        self.request(|roles, _, request| roles.scrub(request, range))
    }

    fn request(&mut self, begin: impl FnOnce(&mut Roles, &mut Outside, Request)) -> Request {
        let request = self.outside.new_request();
        match &self.stop {
            Some(stop) => self.outside.stop(&stop.why),
            None => begin(&mut self.roles, &mut self.outside, request),
        }
        request
    }

    /// Serves a connection that another node has made, for as long as it lasts. If the host has
    /// authenticated the caller, pass its name as `peer`: the caller then cannot act under any other name.
    pub fn serve(&mut self, peer: Option<&str>, now: Instant) -> (Request, Link) {
        self.outside.now = now;
        let (request, link) = self.outside.accept();
        match &self.stop {
            Some(stop) => self.outside.stop(&stop.why),
            None => self.roles.serve(Caller::new(link, peer, now)),
        }
        (request, link)
    }

    /// Cancels a request, and closes its links. An [`Action::Finished`] that was already queued for it is
    /// still delivered.
    pub fn cancel(&mut self, request: Request) {
        self.roles.cancel(&mut self.outside, request);
        self.local.iter_mut().for_each(|local| local.barriers.cancel(request));
    }

    /// Says that a host with no state machine has applied the log up to `lsn`, for commits that wait at
    /// that level. The node refuses to truncate its log below `lsn`, so never apply beyond what is
    /// [confirmed](Self::confirmed).
    pub fn applied(&mut self, lsn: Lsn) {
        if let Some(local) = self.local.as_mut().filter(|local| local.machine.is_none()) {
            local.applied = local.applied.max(lsn.min(local.disk.durable()));
        }
    }

    /// Ends the node's term, its requests and its links now. [`Action::Stopped`] follows once no append,
    /// truncation, trim or mend is under way. The engine waits for any other call for at most a tenth of
    /// the timeout.
    pub fn shut_down(&mut self, now: Instant) {
        self.outside.now = now;
        self.stop(Error::Stopped);
    }

    fn stop(&mut self, why: Error) {
        if self.stop.is_some() {
            return;
        }
        (self.opening, self.roles) = (None, Roles::default());
        let (outside, disk) = (&mut self.outside, self.local.as_ref().map(|local| &local.disk));
        outside.stop(&why);
        outside.abandon_all(|call| disk.is_none_or(|disk| !disk.has_call(call)));
        let (may_store, deadline) =
            (matches!(why, Error::Stopped), outside.after(outside.config.grace()));
        self.stop = Some(Stop { why, may_store, deadline, is_complete: false });
    }

    /// Why the node has stopped or is stopping, or `None` while it runs.
    pub fn why_stopped(&self) -> Option<Error> {
        self.stop.as_ref().map(|stop| stop.why.for_stopped_node())
    }

    /// The handle for commits, while this node is the primary.
    pub fn leader(&self) -> Option<&Leader> {
        self.roles.leader()
    }

    /// The node that leads or is taking over, if this node has heard from it within the failover timeout.
    /// It may be this node.
    pub fn primary(&self) -> Option<&str> {
        let local = self.local.as_ref().filter(|_| self.stop.is_none())?;
        match self.leader() {
            Some(_) => Some(&local.state().name),
            None => local.contact.primary(&self.outside),
        }
    }

    /// The cluster as this node sees it, once it has opened.
    pub fn status(&mut self, now: Instant) -> Option<ClusterStatus> {
        self.outside.now = now;
        let local = self.local.as_ref()?;
        Some(ClusterStatus {
            cluster: local.state().cluster.clone(),
            node: local.state().name.to_ascii_lowercase(),
            term: local.promised(),
            primary: self.primary().map(str::to_ascii_lowercase),
            is_store_reachable: local.is_store_reachable,
            unreachable: local.unreachable.clone(),
            trouble: self.roles.trouble(),
            overview: self.roles.overview(&self.outside, local),
        })
    }

    /// The node's state as it was last stored, once it has opened.
    pub fn state(&self) -> Option<&NodeState> {
        self.local.as_ref().map(|local| local.disk.stored())
    }

    /// How far this node's own durable log is known to be confirmed. No failover can remove a record that
    /// ends at or before this position, so such records may be applied. The position starts at zero, and
    /// moves back while damage is being repaired. On a standby it can be inside a record that has not fully
    /// arrived.
    pub fn confirmed(&self) -> Lsn {
        self.local.as_ref().map_or(Lsn::ZERO, |local| local.confirmed)
    }

    /// Whether the state machine may be read: it is fully loaded, and has replayed all that the node knew
    /// to be confirmed when it opened. On a primary, the machine must also have applied every record of
    /// earlier terms.
    pub fn is_machine_ready(&self) -> bool {
        let Some(local) = self.local.as_ref().filter(|_| self.stop.is_none()) else { return false };
        let has_inherited =
            self.leader().is_none() || local.applied >= local.state().history.start();
        has_inherited && local.machine.as_ref().is_some_and(|machine| machine.is_ready(&local.disk))
    }

    /// Reports how an action ended. Deliver all pending events before polling again, so that WAL which has
    /// arrived together shares a sync.
    pub fn handle(&mut self, event: Event<'_>, now: Instant) {
        let outside = &mut self.outside;
        match event {
            Event::Answered(call, answer) => outside.answered(call, answer),
            Event::Connected(link) => outside.links.connected(link, now),
            Event::Received(link, bytes) => outside.links.received(link, bytes, now),
            Event::Sent(link) => outside.links.sent(link),
            Event::Broken(link, error) => outside.links.broken(link, error),
        }
    }

    /// Says what to begin next. `waker` is woken when a [`Leader`] has something for the engine.
    ///
    /// This call runs the wakers of the commits that it confirms or fails.
    pub fn poll(&mut self, now: Instant, waker: &Waker) -> Action {
        if let Some(action) = self.outside.next_action() {
            return action;
        }
        self.outside.now = now;
        if let (None, Some(local)) = (&self.stop, &mut self.local) {
            local.disk.collect(&mut self.outside).unwrap_or_else(|it| self.stop(Error::disk(it)));
        }
        // The log's next call goes first, or the disk would stand idle while committers are woken.
        if let Some(action) = self.outside.next_action() {
            return action;
        }
        self.outside.must_repeat = true;
        while std::mem::take(&mut self.outside.must_repeat) {
            (self.outside.wake_at, self.outside.wants_yield) = (None, false);
            self.advance(waker);
            if let Some(why) = self.outside.failure.take() {
                self.stop(why);
                self.outside.must_repeat = true;
            }
        }
        self.outside.links.flush();

        match (self.outside.next_action(), &mut self.stop) {
            (Some(action), _) => action,
            (None, Some(Stop { why, is_complete: true, .. })) => {
                let later = why.for_stopped_node();
                Action::Stopped(std::mem::replace(why, later))
            }
            (None, _) if self.outside.wants_yield => {
                self.outside.yields += 1;
                Action::Yield
            }
            (None, _) => Action::Sleep(self.outside.wake_at),
        }
    }

    fn advance(&mut self, waker: &Waker) {
        let outside = &mut self.outside;
        match (&mut self.stop, &mut self.opening, &mut self.local) {
            (Some(stop), _, local) => {
                let Stop { may_store, deadline, is_complete, .. } = stop;
                *is_complete = *is_complete
                    || local
                        .as_mut()
                        .is_none_or(|it| it.disk.wind_down(outside, may_store, *deadline));
                outside.abandon_all(|_| *is_complete);
            }
            (None, Some(opening), _) => match opening.advance(outside) {
                Poll::Pending => {}
                Poll::Ready(Ok(disk)) => {
                    self.local = Some(Local::new(disk, opening.machine));
                    (self.opening, outside.must_repeat) = (None, true);
                    outside.act(Action::Opened);
                }
                Poll::Ready(Err(why)) => outside.failure = Some(why),
            },
            (None, None, None) => {}
            (None, None, Some(local)) => match self.roles.advance(outside, local, waker) {
                Ok(()) => local.disk.work(outside),
                Err(why) => outside.failure = Some(why),
            },
        }
    }
}

#[cfg(test)]
mod tests;
