//! One node's program, written as a user of the driver would, and as impatient as any.

use std::io;
use std::time::Duration;

use support::linearizable::INITIAL;
use syncrep::driver::{Config, Error, ExecuteError, Leader, Log, Node, Replica};
use syncrep::{Level, Lsn, Unconfirmed};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::counts::Event;
use crate::deadlines::Office;
use crate::disk::{NodeDisk, end_of_records};
use crate::files::LogOnFiles;
use crate::ledger::Ledger;
use crate::network::{self, Stream};
use crate::oracle::value_of;
use crate::store::RemoteStore;
use crate::world::{NAMES, Order, Process, Stack, World};

type LedgerReplica = Replica<Ledger, LogOnFiles, RemoteStore>;

struct Host<L> {
    process: Process,
    node: Node<L, RemoteStore>,
    replica: Option<LedgerReplica>,
}

impl<L> Clone for Host<L> {
    fn clone(&self) -> Self {
        Self {
            process: self.process.clone(),
            node: self.node.clone(),
            replica: self.replica.clone(),
        }
    }
}

/// Boots the machine after each crash, and opens its node again whenever that has stopped.
pub async fn run(world: World, index: usize, config: Config) {
    loop {
        let process = Process::boot(&world, index);
        let program = async {
            loop {
                open_and_run(&process, config.clone()).await;
            }
        };
        tokio::select! {
            biased;
            () = world.until(|state| !process.is_alive(state)) => {}
            () = program => {}
        }
        let ticks = world.lock().rng.choice([1, 1, 10, 50]).unwrap();
        world.sleep_ticks(ticks..=ticks).await;
    }
}

/// Returns `None` if it has dropped the future.
async fn impatiently<T>(world: &World, future: impl Future<Output = T>) -> Option<T> {
    if !world.chance(|odds| odds.dropped_future) {
        return Some(future.await);
    }
    let millis = {
        let rng = &mut world.lock().rng;
        let most = rng.choice([1, 10, 100]).unwrap();
        rng.u64(..=most)
    };
    let outcome = tokio::time::timeout(Duration::from_millis(millis), future).await;
    outcome.inspect_err(|_| world.count(Event::FuturesDropped)).ok()
}

async fn open_and_run(process: &Process, config: Config) {
    let (name, store, stack) =
        (NAMES[process.node], RemoteStore(process.clone()), process.world.lock().stack);
    let files = async || LogOnFiles::open(process).await.map_err(|error| Error::Disk(error.into()));
    match stack {
        Stack::OwnLog => {
            let opened =
                open(process, Node::open(name, NodeDisk(process.clone()), store, config)).await;
            let Some(host) =
                opened.map(|node| Host { process: process.clone(), node, replica: None })
            else {
                return;
            };
            host.clone().run(host.apply()).await;
        }
        Stack::FileLog => {
            let opened =
                open(process, async { Node::open(name, files().await?, store, config).await })
                    .await;
            let Some(host) =
                opened.map(|node| Host { process: process.clone(), node, replica: None })
            else {
                return;
            };
            host.clone().run(host.apply_records()).await;
        }
        Stack::ReplicaInMemory | Stack::ReplicaOnDisk => {
            let opening = async {
                Replica::open(name, files().await?, store, Ledger::new(process), config).await
            };
            let Some(replica) = open(process, opening).await else { return };
            let host = Host {
                process: process.clone(),
                node: replica.node().clone(),
                replica: Some(replica),
            };
            host.clone().run(host.read()).await;
        }
    }
}

async fn open<T>(process: &Process, opening: impl Future<Output = Result<T, Error>>) -> Option<T> {
    if let Ok(mut state) = process.lock() {
        state.machines[process.node].applied = 0;
    }
    match impatiently(&process.world, opening).await {
        Some(Ok(opened)) => return Some(opened),
        Some(Err(error @ (Error::Record(_) | Error::Disk(_) | Error::Machine(_)))) => {
            process.note(format_args!("cannot open: {error}"));
            process.world.sleep_ticks(1..=5).await;
        }
        Some(Err(error)) => panic!("{error}"),
        None => process.note(format_args!("gives up opening")),
    }
    None
}

impl Host<LogOnFiles> {
    /// As `Node::records` does for a bare `FileLog`.
    async fn apply_records(self) {
        let (mut ledger, mut confirmed) = (Ledger::new(&self.process), Lsn::ZERO);
        while let Ok(further) = self.node.confirmed_beyond(confirmed).await {
            let unread = Lsn::new(ledger.digest.end)..further;
            let Ok(records) = self.node.log().inner().records(unread.clone()).await else {
                let _ = self.node.scrub(unread).await;
                self.world().sleep_ticks(1..=1).await;
                continue;
            };
            if records.iter().any(|(end, record)| ledger.take(end, record).is_err()) {
                return;
            }
            confirmed = if records.is_empty() { further } else { records.end() };
            let _ = self.node.applied(records.end()).await;
        }
    }

    /// No reader may see a state that the log never gave.
    async fn read(self) {
        while let Ok(digest) =
            self.replica.as_ref().unwrap().read_stale(|ledger| ledger.digest).await
        {
            if let Ok(mut state) = self.process.lock() {
                let is_known = state.oracle.knows(digest);
                state.require(
                    is_known,
                    format_args!("a reader sees a state that never was: {digest:?}"),
                );
            }
            self.world().sleep_ticks(1..=10).await;
        }
    }
}

impl<L: Log> Host<L> {
    /// Ends when the node has stopped. `use_log` runs beside it.
    async fn run(self, use_log: impl Future<Output = ()> + Send + 'static) {
        let (orders, mut ordered) = mpsc::unbounded_channel();
        if let Ok(mut state) = self.process.lock() {
            let machine = &mut state.machines[self.process.node];
            machine.orders = Some(orders);
            machine.process.set(false);
        }
        self.process.note(format_args!("has opened"));
        let mut tasks = JoinSet::new();
        if self.world().lock().is_automatic {
            tasks.spawn(self.clone().run_by_itself());
            tasks.spawn(self.clone().lead_when_elected());
            tasks.spawn(self.clone().watch_status());
        } else {
            tasks.spawn(self.clone().follow());
        }
        tasks.spawn(self.clone().read_linearizably());
        tasks.spawn(use_log);
        let why = loop {
            tokio::select! {
                biased;
                why = self.node.stopped() => break why,
                Some(order) = ordered.recv() => drop(tasks.spawn(self.clone().obey(order))),
                Some(_) = tasks.join_next() => {}
            }
        };
        self.process.note(format_args!("{why}"));
        if let Ok(mut state) = self.process.lock() {
            let machine = &mut state.machines[self.process.node];
            machine.orders = None;
            let has_cause = machine.process.get() || machine.files.may_fail;
            state.require(has_cause, format_args!("a node has stopped for no reason: {why}"));
        }
    }

    fn world(&self) -> &World {
        &self.process.world
    }

    /// The node has missed something through no fault of its own, so nobody can count on it.
    fn let_down(&self) {
        self.world().lock().machines[self.process.node].process.strike();
    }

    async fn obey(self, order: Order) {
        match order {
            Order::Serve(peer, stream) => {
                match impatiently(self.world(), self.node.serve_peer(NAMES[peer], stream)).await {
                    // It has most likely just answered a fence.
                    Some(Ok(())) => self.process.maybe_crash(|odds| odds.crash_after_an_answer),
                    Some(Err(_)) => {}
                    None => self.let_down(),
                }
            }
            Order::TakeOver => self.take_over().await,
            Order::HandOver(successor) => self.hand_over(NAMES[successor]).await,
            Order::SetPolicy(policies) => self.set_policy(policies).await,
            Order::ChangeMembers => self.change_members().await,
            Order::ShutDown => {
                self.process.note(format_args!("is shut down"));
                self.world().count(Event::Shutdowns);
                self.world().lock().machines[self.process.node].process.set(true);
                impatiently(self.world(), self.node.shut_down()).await;
            }
        }
    }

    fn dial(&self, name: &str) -> impl Future<Output = io::Result<Stream>> + use<L> {
        network::dial(self.process.clone(), NAMES.iter().position(|other| *other == name).unwrap())
    }

    async fn run_by_itself(self) {
        // Each attempt that is not dropped lasts until the node stops.
        while impatiently(self.world(), self.node.run(|name| self.dial(&name))).await.is_none() {}
    }

    async fn lead_when_elected(self) {
        while let Ok(leader) = self.node.elected().await {
            self.world().count(Event::AutomaticFailovers);
            self.lead(leader.clone(), None).await;
            leader.ended().await;
        }
    }

    async fn watch_status(self) {
        let (mut last, mut fell_back_in) = (String::new(), None);
        while let Ok(status) = self.node.status().await {
            let (condition, why) = (status.condition(), status.why_commits_wait().unwrap_or(""));
            let policy = status.policy().map_or("?".into(), ToString::to_string);
            let summary = format!("{condition} under {policy:?} {why}");
            if std::mem::replace(&mut last, summary) != last {
                self.process.note(format_args!("sees {last}"));
            }
            let has_fallen_back = status.has_fallen_back() && self.node.leader().is_some();
            if has_fallen_back && fell_back_in.replace(status.term()) != Some(status.term()) {
                self.world().count(Event::TermsThatFellBack);
            }
            if let Ok(mut state) = self.process.lock() {
                state.machines[self.process.node].status = Some(status);
            }
            self.world().sleep_ticks(10..=10).await;
        }
    }

    async fn hand_over(&self, successor: &str) {
        match impatiently(self.world(), self.node.hand_over(successor)).await {
            Some(Ok(())) if successor != NAMES[self.process.node] => {
                self.process.note(format_args!("has handed over to {successor}"));
                self.world().count(Event::HandOvers);
            }
            Some(Err(error @ Error::HandOver(_))) => self.process.note(format_args!("{error}")),
            _ => {}
        }
    }

    /// It does not wait for one read before the next, so that a deposed primary is asked too.
    async fn read_linearizably(self) {
        let mut reads = JoinSet::new();
        loop {
            self.world().sleep_ticks(1..=16).await;
            let host = self.clone();
            reads.spawn(async move { impatiently(host.world(), host.read_once()).await });
            while reads.try_join_next().is_some() {}
        }
    }

    async fn read_once(&self) -> Option<()> {
        let (node, leader) = (self.process.node, self.node.leader());
        let began = {
            let mut state = self.process.lock().ok()?;
            if leader.as_ref().is_some_and(|it| it.term() < state.oracle.latest_term()) {
                state.counts.count(Event::ReadsAskedOfDeposedPrimaries);
            }
            state.oracle.now()
        };
        // A plain node reads exactly at its barrier, which is the oldest state that it may show.
        let end = match &self.replica {
            Some(replica) => replica.read(|ledger| ledger.digest.end).await.ok()?,
            None => self.node.read_barrier().await.ok()?.get(),
        };
        while self.replica.is_none() && self.process.lock().ok()?.machines[node].applied < end {
            self.world().sleep_ticks(1..=1).await;
        }
        let mut state = self.process.lock().ok()?;
        let value = match state.stack {
            Stack::OwnLog if end == 0 => Some(INITIAL),
            Stack::OwnLog => {
                let log = &state.machines[node].disk.log[..end as usize];
                Some(value_of(&log[end_of_records(&log[..log.len() - 1])..]))
            }
            _ => state.oracle.value_at(end),
        };
        state.require(value.is_some(), format_args!("a read is at {end}, where no record ends"));
        let returned = state.oracle.now();
        state.oracle.history.read(value?, began, returned);
        state.counts.count(if leader.is_some() {
            Event::ReadsOnPrimaries
        } else {
            Event::ReadsOnStandbys
        });
        Some(())
    }

    async fn follow(self) {
        let mut last = String::new();
        loop {
            let follow = self.node.follow(|name| self.dial(self.look_up(&name)));
            let why = impatiently(self.world(), follow)
                .await
                .map_or("dropped".into(), |why| why.to_string());
            if why != last {
                self.process.note(format_args!("is not following: {why}"));
            }
            last = why;
            let is_realistic = self.world().lock().pace.is_realistic();
            self.world().sleep_millis(if is_realistic { 10..=50 } else { 1..=4 }).await;
        }
    }

    /// A stale address may lead to any node that takes itself for the primary.
    fn look_up<'a>(&self, name: &'a str) -> &'a str {
        let is_stale = self.world().chance(|odds| odds.stale_address);
        let stale = {
            let state = &mut *self.world().lock();
            let others = state.machines.iter().zip(NAMES).filter(|(machine, other)| {
                is_stale
                    && machine.is_leading()
                    && ![name, NAMES[self.process.node]].contains(other)
            });
            state.rng.choice(Vec::from_iter(others.map(|(_, other)| other)))
        };
        stale.inspect(|_| self.let_down()).unwrap_or(name)
    }

    /// What a node applies is as good as acknowledged, since clients can read it there.
    async fn apply(self) {
        let (mut confirmed, mut applied) = (Lsn::ZERO, 0);
        while let Ok(further) = self.node.confirmed_beyond(confirmed).await {
            confirmed = further;
            // What was confirmed must stay so, however late the host gets round to reading it.
            if self.world().chance(|odds| odds.slow_disk / 10.0) {
                self.world().sleep_ticks(1..=50).await;
            }
            if let Ok(state) = self.process.lock().as_deref_mut() {
                let machine = &mut state.machines[self.process.node];
                let log = &machine.disk.log;
                let news =
                    log.get(applied..log.len().min(confirmed.get() as usize)).unwrap_or_default();
                let records = &news[..end_of_records(news)];
                state.oracle.acknowledged(self.node.state().promised(), applied, records);
                applied += records.len();
                machine.applied = applied as u64;
            }
            let _ = self.node.applied(Lsn::new(applied as u64)).await;
        }
    }

    async fn take_over(&self) {
        let (began, log_before) =
            (Instant::now(), self.world().lock().machines[self.process.node].disk.log.clone());
        let error =
            match impatiently(self.world(), self.node.take_over(|name| self.dial(&name))).await {
                Some(Ok(leader)) => return self.lead(leader, Some((began, &log_before))).await,
                Some(Err(error)) => error,
                None => {
                    self.process.note(format_args!("gives up taking over"));
                    self.world().sleep_millis(1..=1).await;
                    let Some(leader) = self.node.leader() else { return };
                    return self.lead(leader, Some((began, &log_before))).await;
                }
            };
        self.process.note(format_args!("cannot take over: {error}"));
        let is_refused = matches!(error, Error::Refused { .. });
        self.world().count(if is_refused {
            Event::FailoversRefused
        } else {
            Event::FailoversThatFailedOtherwise
        });
    }

    /// If an operator has `asked` for it, that comes with when, and with the log as it was then.
    async fn lead(&self, leader: Leader, asked: Option<(Instant, &[u8])>) {
        let began = asked.map_or_else(Instant::now, |(began, _)| began);
        let (term, start) = (leader.term(), leader.rep().history().unwrap().start().get() as usize);
        let office = Office::new(self.process.clone(), leader.clone(), began);
        {
            let Ok(mut state) = self.process.lock() else { return };
            let machine = &mut state.machines[self.process.node];
            // If it has been deposed already, its log may be another's by now.
            if leader.rep().is_closed()
                || machine.leader.replace(leader.clone()).is_some_and(|it| it.term() == term)
            {
                return;
            }
            // On files, the ledgers show what a term began with.
            if state.stack == Stack::OwnLog {
                let log = state.machines[self.process.node].disk.log[..start].to_vec();
                if asked.is_some_and(|(_, log_before)| !log_before.starts_with(&log)) {
                    state.counts.count(Event::FailoversThatFetched);
                }
                state.oracle.took_office(term, log);
            }
            state.counts.count(Event::Failovers);
            state.oracle.note_term(term);
            state.offices.push(office.clone());
        }
        self.process
            .note(format_args!("leads term {term} from {start}, under {}", leader.rep().policy()));
        self.process.maybe_be_deposed(|odds| odds.strike_on_taking_office);
        office.judge(Client(office.clone(), None).commit());
        for replica in [None, self.replica.clone()] {
            tokio::spawn(Client(office.clone(), replica).run());
        }
        let first_news = Lsn::new(self.world().lock().oracle.acknowledged_bytes() as u64 + 1);
        if leader.rep().wait(first_news, Level::Flush).await.is_ok() {
            self.process.maybe_be_deposed(|odds| odds.strike_on_first_confirmation);
        }
        leader.ended().await;
        self.process.note(format_args!("no longer leads term {term}"));
    }

    async fn change_members(&self) {
        let Some(leader) = self.node.leader() else { return };
        let (kind, [one, other]) = {
            let state = &mut *self.world().lock();
            (state.rng.u8(..3), [(); 2].map(|()| NAMES[state.rng.usize(..state.machines.len())]))
        };
        let outcome = match kind {
            0 => impatiently(self.world(), leader.add_node_beside(one, other)).await,
            1 => impatiently(self.world(), leader.replace_node(one, other)).await,
            _ => impatiently(self.world(), leader.remove_node(one)).await,
        };
        if let Some(Ok(())) = outcome {
            self.process.note(format_args!("has changed the members to {}", leader.rep().policy()));
            self.world().count(Event::MembersChanged);
            self.process.maybe_be_deposed(|odds| odds.strike_on_new_policy);
        }
    }

    async fn set_policy(&self, policy: Vec<String>) {
        let Some(leader) = self.node.leader() else { return };
        let mut parsed = policy.iter().map(|text| text.parse().unwrap());
        let change = leader.set_policy_with_fallbacks(parsed.next().unwrap(), parsed);
        match impatiently(self.world(), change).await {
            Some(Ok(_)) => {
                self.process.note(format_args!("has set {policy:?}"));
                self.world().count(Event::PolicyChanges);
                self.process.maybe_be_deposed(|odds| odds.strike_on_new_policy);
            }
            Some(Err(error)) => self.process.note(format_args!("cannot set {policy:?}: {error}")),
            None => self.process.note(format_args!("gives up setting {policy:?}")),
        }
    }
}

/// With a replica, it waits for each record's output.
#[derive(Clone)]
struct Client(Office, Option<LedgerReplica>);

impl Client {
    /// It does not wait for one commit before the next, so a primary with no quorum builds up a tail.
    async fn run(self) {
        let world = &self.0.process.world;
        // Those who waited through the failover all come at once.
        let mut backlog = if world.chance(|odds| odds.backlog_of_clients) { 20_u32 } else { 0 };
        while !self.0.leader.rep().is_closed() {
            if !world.lock().has_clients {
                world.sleep_ticks(20..=20).await;
                continue;
            }
            let (world_too, commit) = (world.clone(), self.clone().commit());
            tokio::spawn(async move { impatiently(&world_too, commit).await });
            backlog = backlog.saturating_sub(1);
            if backlog == 0 {
                world.sleep_ticks(1..=12).await;
            }
        }
    }

    /// Returns whether it was acknowledged.
    async fn commit(self) -> bool {
        let world = &self.0.process.world;
        let record = {
            let state = &mut *world.lock();
            let length = state.rng.u8(8..20);
            let bytes = (1..length).map(|_| state.rng.u8(..));
            let (record, now) =
                (Vec::from_iter(std::iter::once(length).chain(bytes)), state.oracle.now());
            state.oracle.history.write_began(value_of(&record), now);
            record
        };
        let is_acknowledged = self.write(record.clone()).await;
        let state = &mut *world.lock();
        if is_acknowledged {
            let now = state.oracle.now();
            state.oracle.history.write_returned(value_of(&record), now);
            state.last_acknowledged_term = state.last_acknowledged_term.max(self.0.leader.term());
        } else if state.oracle.never_appended.contains(&record) {
            state.oracle.history.write_refused(value_of(&record));
        }
        is_acknowledged
    }

    async fn write(&self, record: Vec<u8>) -> bool {
        let (Office { process, leader, .. }, waiter) = (&self.0, self.0.waiter());
        if let Some(replica) = &self.1 {
            // Once it is confirmed, it waits for the ledger and not for the term.
            drop(waiter);
            let outcome = replica.execute(&record).await;
            let mut state = process.world.lock();
            match &outcome {
                Ok((_, applied)) => {
                    state.require(
                        *applied == record,
                        format_args!("a client gets another's output"),
                    );
                    state.counts.count(Event::Executions);
                }
                Err(ExecuteError::NotPrimary { .. }) => {
                    state.oracle.never_appended.insert(record);
                }
                Err(_) => {}
            }
            return outcome.is_ok();
        }
        let Ok(submitted) = leader.submit(&record).await else {
            process.world.lock().oracle.never_appended.insert(record);
            return false;
        };
        if !matches!(submitted.confirm(Level::Flush).await, Ok(_) | Err(Unconfirmed::NotRequired)) {
            return false;
        }
        let (term, end) = (submitted.term(), submitted.lsn().get() as usize);
        let start = end - record.len();
        process.note(format_args!("acknowledges {start}..{end} in term {term}"));
        let mut state = process.world.lock();
        state.oracle.acknowledged(term, start, &record);
        state.counts.count(Event::Acknowledgements);
        if state.oracle.is_superseded(term) {
            state.counts.count(Event::AcknowledgementsByDeposedPrimaries);
        }
        true
    }
}
