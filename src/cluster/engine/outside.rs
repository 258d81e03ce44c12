//! The world as the engine's parts see it: the time, the links, and the calls that are under way.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, ErrorKind};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::action::{Action, Answer, Call, FromAnswer, Link, Request, Task};
use super::links::Links;
use crate::cluster::config::Config;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::cluster::failover::codec::Version;
use crate::cluster::leader::Leader;
use crate::lsn::Lsn;

/// A moment, or `None` for one that is too far away ever to come.
pub(super) type Deadline = Option<Instant>;

#[derive(Debug)]
pub(super) struct Outside {
    pub(super) config: Config,
    pub(super) now: Instant,
    pub(super) links: Links,
    actions: VecDeque<Action>,
    /// Each call stays here until its owner takes the answer, or abandons it.
    calls: Vec<Pending>,
    requests: BTreeSet<Request>,
    /// Requests, links and calls are all numbered from this.
    last_number: u64,
    /// The earliest deadline that a part has asked about in this pass, and that has not passed.
    pub(super) wake_at: Deadline,
    /// Whether a part has changed something that an earlier one must act on.
    pub(super) must_repeat: bool,
    pub(super) wants_yield: bool,
    /// How often the host has been asked to yield.
    pub(super) yields: u64,
    /// What the log has reported, whoever asked, each with the position that was asked about.
    pub(super) damage: Vec<(Lsn, Damage)>,
    /// A part has met an error that must stop the node.
    pub(super) failure: Option<Error>,
}

pub(super) fn no_answer_in(time: Duration) -> io::Error {
    io::Error::new(ErrorKind::TimedOut, format!("no answer in {time:?}"))
}

#[derive(Debug)]
struct Pending {
    call: Call,
    /// Where it starts, if it is a read of the log.
    read: Option<Lsn>,
    answer: Option<io::Result<Answer>>,
}

impl Outside {
    pub(super) fn new(config: Config, now: Instant) -> Self {
        Self {
            config,
            now,
            links: Links::default(),
            actions: VecDeque::new(),
            calls: Vec::new(),
            requests: BTreeSet::new(),
            last_number: 0,
            wake_at: None,
            must_repeat: false,
            wants_yield: false,
            yields: 0,
            damage: Vec::new(),
            failure: None,
        }
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub(super) fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    /// Links come first, so that a request's dials are all out before it is finished.
    pub(super) fn next_action(&mut self) -> Option<Action> {
        self.links.actions.pop_front().or_else(|| self.actions.pop_front())
    }

    pub(super) fn after(&self, time: Duration) -> Deadline {
        self.now.checked_add(time)
    }

    pub(super) fn after_timeout(&self) -> Deadline {
        self.after(self.config.timeout)
    }

    /// Whether `deadline` has passed. If not, arranges for the engine to be polled at that time.
    pub(super) fn has_passed(&mut self, deadline: Deadline) -> bool {
        let Some(deadline) = deadline else { return false };
        if deadline > self.now {
            self.wake_at = Some(self.wake_at.map_or(deadline, |earliest| earliest.min(deadline)));
        }
        deadline <= self.now
    }

    /// Fails once the timeout has passed since `start`.
    pub(super) fn check_timeout(&mut self, start: Instant) -> io::Result<()> {
        if self.has_passed(start.checked_add(self.config.timeout)) {
            Err(self.timed_out())
        } else {
            Ok(())
        }
    }

    /// Fails once a base has not moved for ten timeouts since `start`.
    pub(super) fn check_base_timeout(&mut self, start: Instant) -> io::Result<()> {
        let time = self.config.patience();
        if self.has_passed(start.checked_add(time)) {
            Err(io::Error::new(ErrorKind::TimedOut, format!("the base has not moved in {time:?}")))
        } else {
            Ok(())
        }
    }

    pub(super) fn timed_out(&self) -> io::Error {
        no_answer_in(self.config.timeout)
    }

    pub(super) fn call(&mut self, task: impl Into<Task>) -> Call {
        let task = task.into();
        let read = if let Task::Read(start, _) = task { Some(start) } else { None };
        let call = self.tell(task);
        self.calls.push(Pending { call, read, answer: None });
        call
    }

    /// Like [`call`](Self::call), but the answer is ignored.
    pub(super) fn tell(&mut self, task: impl Into<Task>) -> Call {
        let call = Call(self.next_number());
        self.act(Action::Call(call, task.into()));
        call
    }

    pub(super) fn answered(&mut self, call: Call, answer: io::Result<Answer>) {
        if let Some(pending) = self.calls.iter_mut().find(|pending| pending.call == call) {
            if let (Some(start), Err(error)) = (pending.read, &answer) {
                self.damage.extend(Damage::of(error).map(|damage| (start, damage.clone())));
            }
            pending.answer.get_or_insert(answer);
        }
    }

    pub(super) fn answer<T: FromAnswer>(&mut self, call: Call) -> Poll<io::Result<T>> {
        let is_answered = |pending: &Pending| pending.call == call && pending.answer.is_some();
        let index = self.calls.iter().position(is_answered);
        let Some(answer) = index.and_then(|index| self.calls.swap_remove(index).answer) else {
            return Poll::Pending;
        };
        let wrong_kind =
            || io::Error::new(ErrorKind::InvalidInput, "the answer does not fit its task");
        Poll::Ready(answer.and_then(|answer| T::from_answer(answer).ok_or_else(wrong_kind)))
    }

    /// Like [`answer`](Self::answer), but abandons the call once the timeout has passed since `start`.
    pub(super) fn answer_in_time<T: FromAnswer>(
        &mut self,
        call: Call,
        start: Instant,
    ) -> Poll<io::Result<T>> {
        let answer = self.answer(call);
        if answer.is_pending() {
            self.check_timeout(start).inspect_err(|_| self.abandon(call))?;
        }
        answer
    }

    pub(super) fn abandon(&mut self, call: Call) {
        self.abandon_all(|other| other == call);
    }

    pub(super) fn abandon_all(&mut self, is_unwanted: impl Fn(Call) -> bool) {
        let unwanted = self.calls.iter().filter(|it| is_unwanted(it.call) && it.answer.is_none());
        self.actions.extend(unwanted.map(|pending| Action::Abandon(pending.call)));
        self.calls.retain(|pending| !is_unwanted(pending.call));
    }

    pub(super) fn is_reading(&self) -> bool {
        self.calls.iter().any(|pending| pending.read.is_some() && pending.answer.is_none())
    }

    pub(super) fn new_request(&mut self) -> Request {
        let request = Request(self.next_number());
        self.requests.insert(request);
        request
    }

    pub(super) fn finish(&mut self, request: Request, outcome: Result<Option<Leader>, Error>) {
        if self.requests.remove(&request) {
            self.act(Action::Finished(request, outcome));
        }
    }

    /// Ends a request for a read barrier.
    pub(super) fn pass(&mut self, request: Request, position: Lsn) {
        if self.requests.remove(&request) {
            self.act(Action::Readable(request, position));
        }
    }

    /// Finishes every request, and closes every link.
    pub(super) fn stop(&mut self, why: &Error) {
        self.links.close_all(why);
        for request in std::mem::take(&mut self.requests) {
            self.act(Action::Finished(request, Err(why.for_stopped_node())));
        }
    }

    /// Returns the link on which the request is being served, if it is such a one.
    pub(super) fn forget(&mut self, request: Request) -> Link {
        self.requests.remove(&request);
        Link(request.0)
    }

    pub(super) fn dial(&mut self, request: Request, node: &str, version: Version) -> Link {
        let link = Link(self.next_number());
        self.links.dial(request, link, node, version, self.now);
        link
    }

    /// A link that a peer has dialled is also the host's request to serve it, under one number.
    pub(super) fn accept(&mut self) -> (Request, Link) {
        let request = self.new_request();
        self.links.accept(Link(request.0), self.now);
        (request, Link(request.0))
    }

    /// Closes a link that was [accepted](Self::accept).
    pub(super) fn hang_up(&mut self, link: Link, outcome: Result<(), Error>) {
        self.links.close(link, outcome.as_ref().err());
        self.finish(Request(link.0), outcome.map(|()| None));
    }
}
