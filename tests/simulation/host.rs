//! One node's process, written as a user of the driver would.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use syncrep::driver::{Config, Error, Leader, Node};
use syncrep::{Level, Lsn, Unconfirmed};
use tokio::sync::mpsc;
use turmoil::net::{TcpListener, TcpStream};

use crate::disk::{NodeDisk, RemoteStore, end_of_records};
use crate::slow_link::SlowLink;
use crate::world::{Event, NAMES, Order, Strike, World};

const PORT: u16 = 7000;

#[derive(Clone)]
struct Host {
    world: World,
    index: usize,
    node: Node<NodeDisk, RemoteStore>,
}

pub async fn run(world: World, index: usize, config: Config) -> turmoil::Result {
    let node = loop {
        let disk = NodeDisk { world: world.clone(), node: index };
        let store = RemoteStore { world: world.clone(), node: index };
        match Node::open(NAMES[index], disk, store, config.clone()).await {
            Err(Error::Record(_)) => world.sleep(5..=5).await,
            node => break node?,
        }
    };
    let (orders, mut ordered) = mpsc::unbounded_channel();
    world.lock().machines[index].orders = Some(orders);
    let host = Host { world, index, node };
    tokio::spawn(host.clone().follow());
    tokio::spawn(host.clone().apply());

    let listener = TcpListener::bind(("0.0.0.0", PORT)).await?;
    loop {
        tokio::select! {
            biased;
            error = host.node.stopped() => return Err(error.into()),
            Some(order) = ordered.recv() => match order {
                Order::TakeOver => drop(tokio::spawn(host.clone().take_over())),
                Order::SetPolicy(policy) => drop(tokio::spawn(host.clone().set_policy(policy))),
            },
            accepted = listener.accept() => drop(tokio::spawn(host.clone().serve(accepted?.0))),
        }
    }
}

fn dial(name: String) -> impl Future<Output = std::io::Result<TcpStream>> {
    TcpStream::connect((name, PORT))
}

impl Host {
    async fn serve(self, stream: TcpStream) {
        // It has most likely just answered a fence.
        if self.node.serve(stream).await.is_ok()
            && self.world.chance(|odds| odds.crash_after_an_answer)
        {
            self.world.lock().struck.push((self.index, Strike::Crash));
        }
    }

    async fn follow(self) {
        let mut last = String::new();
        loop {
            let dial =
                async |name| Ok(SlowLink::new(dial(self.look_up(name)).await?, self.world.clone()));
            let why = self.node.follow(dial).await.to_string();
            if why != last {
                self.world.note(self.index, format_args!("is not following: {why}"));
            }
            last = why;
            self.world.sleep(1..=4).await;
        }
    }

    /// A stale address may lead to any node that takes itself for the primary.
    fn look_up(&self, name: String) -> String {
        let is_stale = self.world.chance(|odds| odds.stale_address);
        let state = &mut *self.world.lock();
        let others = state.machines.iter().zip(NAMES).filter(|(machine, other)| {
            is_stale && machine.is_leading && ![&*name, NAMES[self.index]].contains(other)
        });
        state.rng.choice(others.collect::<Vec<_>>()).map_or(name, |(_, other)| other.to_owned())
    }

    /// What a node applies is as good as acknowledged, since clients can read it there.
    async fn apply(self) {
        let (mut confirmed, mut applied) = (Lsn::ZERO, 0);
        while let Ok(further) = self.node.confirmed_beyond(confirmed).await {
            confirmed = further;
            // What was confirmed must stay so, however late the host gets round to reading it.
            if self.world.chance(|odds| odds.slow_disk / 10.0) {
                self.world.sleep(1..=50).await;
            }
            {
                let state = &mut *self.world.lock();
                let machine = &mut state.machines[self.index];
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

    async fn take_over(self) {
        let (world, index) = (&self.world, self.index);
        // Each node is dialled once to be fenced, and again only to fetch from it.
        let (dialled, has_fetched) =
            (std::sync::Mutex::new(Vec::new()), Arc::new(AtomicBool::new(false)));
        let dial = |name: String| {
            let mut dialled = dialled.lock().unwrap();
            has_fetched.fetch_or(dialled.contains(&name), Ordering::Relaxed);
            dialled.push(name.clone());
            dial(name)
        };
        let leader = match self.node.take_over(dial).await {
            Ok(leader) => leader,
            Err(error) => {
                world.note(index, format_args!("cannot take over: {error}"));
                let is_refused = matches!(error, Error::Refused { .. });
                let event = if is_refused {
                    Event::FailoversRefused
                } else {
                    Event::FailoversThatFailedOtherwise
                };
                return world.lock().counts.count(event);
            }
        };
        let (term, start) = (leader.term(), leader.rep().wal_end().get() as usize);
        world.note(
            index,
            format_args!("leads term {term} from {start}, under {}", leader.rep().policy()),
        );
        {
            let state = &mut *world.lock();
            // If it was deposed while the store's answer was on its way, its log may be another's by now.
            if leader.rep().is_closed() {
                return state.counts.count(Event::FailoversThatFailedOtherwise);
            }
            state.oracle.took_office(term, state.machines[index].disk.log[..start].to_vec());
            state.counts.count(Event::Failovers);
            if has_fetched.load(Ordering::Relaxed) {
                state.counts.count(Event::FailoversThatFetched);
            }
            state.machines[index].is_leading = true;
        }
        world.maybe_depose(index, |odds| odds.strike_on_taking_office);
        (0..2).for_each(|_| drop(tokio::spawn(self.clone().client(leader.clone()))));
        let first_news = Lsn::new(world.lock().oracle.acknowledged_bytes() as u64 + 1);
        if leader.confirm(first_news, Level::Flush).await.is_ok() {
            world.maybe_depose(index, |odds| odds.strike_on_first_confirmation);
        }
        leader.ended().await;
        world.note(index, format_args!("no longer leads term {term}"));
        world.lock().machines[index].is_leading = self.node.leader().is_some();
    }

    /// It does not wait for one commit before the next, so a primary with no quorum builds up a tail.
    async fn client(self, leader: Leader) {
        // Those who waited through the failover all come at once.
        let mut backlog =
            if self.world.chance(|odds| odds.backlog_of_clients) { 20_u32 } else { 0 };
        while self.world.lock().has_clients {
            let record = {
                let rng = &mut self.world.lock().rng;
                let length = rng.u8(6..20);
                std::iter::once(length).chain((1..length).map(|_| rng.u8(..))).collect::<Vec<_>>()
            };
            let Ok(end) = leader.append(&record).await else { return };
            let (host, leader) = (self.clone(), leader.clone());
            tokio::spawn(async move {
                if let Ok(_) | Err(Unconfirmed::NotRequired) =
                    leader.confirm(end, Level::Flush).await
                {
                    host.acknowledge(&leader, end, &record);
                }
            });
            backlog = backlog.saturating_sub(1);
            if backlog == 0 {
                self.world.sleep(1..=12).await;
            }
        }
    }

    fn acknowledge(&self, leader: &Leader, end: Lsn, record: &[u8]) {
        let (term, start) = (leader.term(), end.get() as usize - record.len());
        self.world
            .note(self.index, format_args!("acknowledges {start}..{} in term {term}", end.get()));
        let state = &mut *self.world.lock();
        state.oracle.acknowledged(term, start, record);
        state.counts.count(Event::Acknowledgements);
        if state.oracle.is_superseded(term) {
            state.counts.count(Event::AcknowledgementsByDeposedPrimaries);
        }
    }

    async fn set_policy(self, policy: String) {
        let Some(leader) = self.node.leader() else { return };
        match leader.set_policy(policy.parse().unwrap()).await {
            Ok(_) => {
                self.world.note(self.index, format_args!("has set {policy:?}"));
                self.world.lock().counts.count(Event::PolicyChanges);
                self.world.maybe_depose(self.index, |odds| odds.strike_on_new_policy);
            }
            Err(error) => {
                self.world.note(self.index, format_args!("cannot set {policy:?}: {error}"))
            }
        }
    }
}
