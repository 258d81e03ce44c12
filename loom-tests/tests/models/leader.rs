//! Committers on other threads meet the engine of a primary: in its queue, and as its term ends.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use loom::thread;
use syncrep_modelled::Unconfirmed;
use syncrep_modelled::driver::{Config, Error, Leader};
use syncrep_modelled::engine::{Action, Answer, Engine, Event, Stored, Task};
use syncrep_modelled::failover::{ClusterRecord, Store};

use crate::explore::Bound;

/// Unoptimised, an engine does not fit on the stack that loom gives its first thread.
fn explore(case: &str, bound: Bound, model: impl Fn() + Copy + Send + Sync + 'static) {
    crate::explore::explore(case, bound, move || {
        thread::Builder::new().stack_size(1 << 15).spawn(model).unwrap().join().unwrap();
    });
}

/// Unlike loom's own, it never wakes for no reason, which could hide a lost wake-up.
#[derive(Default)]
struct Signal(loom::sync::Mutex<bool>, loom::sync::Condvar);

impl Signal {
    fn wait(&self) {
        let mut is_set = self.0.lock().unwrap();
        while !std::mem::take(&mut *is_set) {
            is_set = self.1.wait(is_set).unwrap();
        }
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, signal) = (pin!(future), Arc::new(Signal::default()));
    let waker = Waker::from(Arc::clone(&signal));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => signal.wait(),
        }
    }
}

#[derive(Default)]
struct Value(Mutex<Option<Vec<u8>>>);

impl Store for Value {
    async fn load(&self) -> io::Result<Option<Vec<u8>>> {
        Ok(self.0.lock().unwrap().clone())
    }

    async fn compare_and_swap(&self, _: Option<&[u8]>, new: &[u8]) -> io::Result<bool> {
        *self.0.lock().unwrap() = Some(new.to_vec());
        Ok(true)
    }
}

/// The only node of a cluster. Its clock moves only for a batch that is being held, so no other timer
/// makes up for a lost wake-up.
struct Host {
    engine: Engine,
    now: Instant,
    signal: Arc<Signal>,
    record: Value,
    log: Vec<u8>,
}

impl Host {
    /// One record fills its queue.
    fn leading() -> (Self, Leader) {
        let (now, record) = (Instant::now(), Value::default());
        block_on(ClusterRecord::create(&record, "test", "a".parse().unwrap())).unwrap();
        let engine = Engine::new("a", Config::default().slots(1).queue_bytes(1), now).unwrap();
        let mut host = Self { engine, now, signal: Arc::default(), record, log: Vec::new() };
        host.engine.take_over();
        host.run_until(|host| host.engine.leader().is_some());
        let leader = host.engine.leader().unwrap().clone();
        (host, leader)
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let waker = Waker::from(Arc::clone(&self.signal));
        loop {
            match self.engine.poll(self.now, &waker) {
                Action::Call(call, task) => {
                    let answer = self.perform(task);
                    self.engine.handle(Event::Answered(call, Ok(answer)), self.now);
                }
                Action::Sleep(_) if is_done(self) => return,
                Action::Sleep(Some(due)) if due < self.now + Duration::from_millis(1) => {
                    self.now = due
                }
                Action::Sleep(_) => self.signal.wait(),
                _ => {}
            }
        }
    }

    fn perform(&mut self, task: Task) -> Answer {
        match task {
            Task::Load(Stored::Record) => {
                return Answer::Value(self.record.0.lock().unwrap().clone());
            }
            Task::Load(Stored::State) => return Answer::Value(None),
            Task::Swap { .. } => return Answer::Swapped(true),
            Task::FindStart | Task::FindEnd(_) => return Answer::Position(0.into()),
            Task::Append(_, data) => self.log.extend(&*data),
            _ => {}
        }
        Answer::Done
    }
}

fn submitting(leader: &Leader, record: u8) -> thread::JoinHandle<Result<usize, Unconfirmed>> {
    let leader = leader.clone();
    thread::spawn(move || block_on(leader.submit(&[record])).map(|it| it.lsn().get() as usize))
}

#[test]
fn each_record_reaches_the_log_at_the_position_that_it_was_given() {
    explore("", Bound::Preemptions(2), || {
        let (mut host, leader) = Host::leading();
        let committers = [b'x', b'y'].map(|record| (record, submitting(&leader, record)));
        host.run_until(|host| host.log.len() == 2);
        for (record, committer) in committers {
            assert_eq!(host.log[committer.join().unwrap().unwrap() - 1], record);
        }
    });
}

#[test]
fn a_committer_that_gives_up_its_turn_passes_it_on() {
    explore("", Bound::Preemptions(2), || {
        let (mut host, leader) = Host::leading();
        block_on(leader.submit(b"x")).unwrap();
        let impatient = leader.clone();
        let mut turn = Box::pin(async move { impatient.submit(b"y").await });
        assert!(turn.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let (giving_up, next) = (thread::spawn(move || drop(turn)), submitting(&leader, b'z'));
        host.run_until(|host| host.log == b"xz");
        assert_eq!((giving_up.join().unwrap(), next.join().unwrap()), ((), Ok(2)));
    });
}

#[test]
fn the_end_of_the_term_reaches_every_committer_and_the_engine() {
    explore("", Bound::Preemptions(1), || {
        let (mut host, leader) = Host::leading();
        block_on(leader.submit(b"x")).unwrap();
        let (committing, ending) = (leader.clone(), leader.clone());
        let commit = thread::spawn(move || block_on(committing.commit(b"y")));
        let end = thread::spawn(move || ending.step_down());
        host.run_until(|host| host.engine.leader().is_none());
        end.join().unwrap();
        match commit.join().unwrap() {
            Err(Unconfirmed::NotAppended) => assert!(!host.log.contains(&b'y')),
            outcome => assert_eq!(outcome.map(drop), Err(Unconfirmed::Closed)),
        }
    });
}

#[test]
fn the_end_of_the_term_empties_the_line_with_no_help_from_the_engine() {
    explore("", Bound::Exhaustive, || {
        let (_host, leader) = Host::leading();
        block_on(leader.submit(b"x")).unwrap();
        let lining_up = submitting(&leader, b'y');
        leader.step_down();
        assert_eq!(lining_up.join().unwrap(), Err(Unconfirmed::NotAppended));
    });
}

#[test]
fn a_request_for_a_policy_is_answered_or_refused() {
    for is_shut_down in [false, true] {
        explore(&format!("shut down: {is_shut_down}"), Bound::Preemptions(2), move || {
            let (mut host, leader) = Host::leading();
            let asking = leader.clone();
            let request = thread::spawn(move || block_on(asking.set_policy("b".parse().unwrap())));
            if is_shut_down {
                host.engine.shut_down(host.now);
                assert!(matches!(request.join().unwrap(), Err(Error::NotPrimary)));
            } else {
                host.run_until(|_| leader.rep().policy().names().eq(["b"]));
                request.join().unwrap().unwrap();
            }
        });
    }
}
