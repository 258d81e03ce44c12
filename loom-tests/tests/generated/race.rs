//! Runs a program on the real source, under loom, and records what each call saw.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Once};
use std::task::{Poll, Wake, Waker};

use syncrep_modelled::{Level, Lsn, Positions, SenderHandle, Standby, SyncRep, Wait, alone};

use crate::explore::{Bound, count_executions};
use crate::judge::{Execution, Seen, judge};
use crate::program::{Answer, Call, Outcome, Peer, Program, WaitId};
use crate::serial::orders;

thread_local!(static RUNNING: RefCell<String> = const { RefCell::new(String::new()) });

/// In a sample, only programs that take this few executions get a second preemption.
const SMALL: u64 = 60;
/// In a sample, about one program in thirty reaches this. Those would take most of the time.
const MOST_EXECUTIONS: usize = 10_000;

impl Program {
    /// Explores it in full, with two preemptions.
    pub fn check(self) {
        let executions = self.printed_on_failure("this_program", || self.explore(2, None));
        assert!(executions > 1, "nothing in this program races");
    }

    /// Explores it as one of many. Returns the number of executions.
    pub fn sample(&self, name: &str) -> u64 {
        self.printed_on_failure(name, || match self.explore(1, Some(MOST_EXECUTIONS)) {
            ..=SMALL => self.explore(2, Some(MOST_EXECUTIONS)),
            executions => executions,
        })
    }

    fn explore(&self, preemptions: usize, limit: Option<usize>) -> u64 {
        let (program, orders) = (self.clone(), orders(self));
        count_executions(Bound::Preemptions(preemptions), limit, move || {
            let execution = execute(&program);
            if let Err(fault) = judge(&program, &orders, &execution) {
                panic!("{fault}\n{execution:?}");
            }
        })
    }

    /// A failure of `check` prints the program as a test called `name`.
    fn printed_on_failure(&self, name: &str, check: impl FnOnce() -> u64) -> u64 {
        // A hook, since loom may abort the process before a panic could be caught.
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let report = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                report(panic);
                eprint!("{}", RUNNING.take());
            }));
        });
        RUNNING.set(format!(
            "\nTo keep this program, paste it into loom-tests/tests/generated/found.rs:\n\n\
             #[test]\nfn {name}() {{\n{self}        .check();\n}}\n\n"
        ));

        let executions = check();
        RUNNING.take();

        executions
    }
}

/// What the threads share. Loom runs them one at a time and cannot see these cells, so they add no
/// ordering. No borrow is held across a call of the library, where loom may switch threads.
struct Host {
    rep: SyncRep,
    senders: RefCell<BTreeMap<Peer, SenderHandle>>,
    tasks: RefCell<BTreeMap<WaitId, Rc<Task>>>,
    /// For a clocked program, how many calls each thread has finished.
    finished: Option<Vec<loom::sync::atomic::AtomicUsize>>,
}

fn execute(program: &Program) -> Execution {
    let host = Rc::new(alone(|| Host::new(program)));
    let spawn = |(thread, calls): (usize, &Vec<Call>)| {
        let (host, calls) = (Rc::clone(&host), calls.clone());
        loom::thread::spawn(move || host.run(thread, &calls))
    };
    // This thread runs none of them, so that any may start first without a preemption.
    let threads: Vec<_> = program.threads.iter().enumerate().map(spawn).collect();
    let calls = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    alone(|| Rc::into_inner(host).unwrap().finish(calls))
}

impl Host {
    fn new(program: &Program) -> Self {
        let clock = |_| loom::sync::atomic::AtomicUsize::new(0);
        let host = Self {
            rep: SyncRep::new(program.policy.parse().unwrap(), program.wal_end.into(), 4).unwrap(),
            senders: RefCell::default(),
            tasks: RefCell::default(),
            finished: program.is_clocked.then(|| program.threads.iter().map(clock).collect()),
        };
        program.setup.iter().for_each(|&call| _ = host.call(call));
        host
    }

    fn finish(self, calls: Vec<Vec<Seen>>) -> Execution {
        let tasks = self.tasks.take();
        // The wake-ups first, since any further call might make up for one that was lost.
        let wakes = tasks.iter().map(|(&id, task)| (id, task.wakes.0.load(Ordering::Relaxed)));
        Execution {
            calls,
            wakes: wakes.collect(),
            first_polls: tasks.iter().map(|(&id, task)| (id, task.first_poll)).collect(),
            outcomes: tasks.iter().map(|(&id, task)| (id, task.poll())).collect(),
            watermarks: Level::ALL.map(|level| self.rep.watermark(level).get()),
            is_established: self.rep.is_established(),
        }
    }

    fn run(&self, thread: usize, calls: &[Call]) -> Vec<Seen> {
        let clocks = self.finished.as_deref().unwrap_or_default();
        let run = |(index, &call)| {
            // Acquire pairs with the store below, in another thread.
            let follows = clocks.iter().map(|clock| clock.load(Ordering::Acquire)).collect();
            let (answer, outcome) = self.call(call);
            let flushed = self.rep.watermark(Level::Flush).get();
            clocks.get(thread).inspect(|clock| clock.store(index + 1, Ordering::Release));
            Seen { follows, answer, outcome, flushed }
        };
        calls.iter().enumerate().map(run).collect()
    }

    fn call(&self, call: Call) -> (Answer, Outcome) {
        let (mut answer, mut outcome) = (Answer::Nothing, None);
        match call {
            Call::Connect(peer) => {
                let standby = Standby::new(peer.name()).identity(peer.identity());
                let sender = self.rep.register(standby).unwrap();
                answer = Answer::Slot(sender.snapshot().slot());
                self.senders.borrow_mut().insert(peer, sender);
            }
            Call::Disconnect(peer) => drop(self.take_sender(peer)),
            Call::Reply(peer, [write, flush, apply]) => self.with_sender(peer, |sender| {
                if sender.reply(Positions::new(write.into(), flush.into(), apply.into())).is_err() {
                    answer = Answer::Refused;
                }
            }),
            Call::SetState(peer, state) => self.with_sender(peer, |s| s.set_state(state)),
            Call::SetVoting(peer, voting) => self.with_sender(peer, |s| s.set_voting(voting)),
            Call::SetPolicy(text) => {
                answer = Answer::Version(self.rep.set_policy(text.parse().unwrap()).get());
            }
            Call::AdvanceWal(to) => self.rep.advance_wal_end(to.into()),
            Call::Wait(id, lsn) => self.start(id, self.rep.wait(Lsn::new(lsn), Level::Flush)),
            Call::WaitEstablished(id) => self.start(id, self.rep.wait_established()),
            Call::Cancel(id) => {
                let task = Rc::clone(&self.tasks.borrow()[&id]);
                outcome = (task.cancel)();
            }
            Call::Close => self.rep.close(),
        }
        (answer, outcome)
    }

    fn take_sender(&self, peer: Peer) -> SenderHandle {
        self.senders.borrow_mut().remove(&peer).unwrap()
    }

    fn with_sender(&self, peer: Peer, call: impl FnOnce(&mut SenderHandle)) {
        let mut sender = self.take_sender(peer);
        call(&mut sender);
        self.senders.borrow_mut().insert(peer, sender);
    }

    fn start<T: Copy + 'static>(&self, id: WaitId, mut wait: Wait<T>) {
        let (wakes, canceller) = (Arc::new(Wakes::default()), wait.canceller());
        let waker = Waker::from(Arc::clone(&wakes));
        let mut poll = move || match wait.poll_with(&waker) {
            Poll::Ready(result) => Some(result.map(drop)),
            Poll::Pending => None,
        };
        let task = Task {
            first_poll: poll(),
            poll: RefCell::new(Box::new(poll)),
            cancel: Box::new(move || Some(canceller.cancel().map(drop))),
            wakes,
        };
        self.tasks.borrow_mut().insert(id, Rc::new(task));
    }
}

/// A wait of either kind, which has been polled once.
struct Task {
    first_poll: Outcome,
    poll: RefCell<Box<dyn FnMut() -> Outcome>>,
    cancel: Box<dyn Fn() -> Outcome>,
    wakes: Arc<Wakes>,
}

impl Task {
    fn poll(&self) -> Outcome {
        self.poll.borrow_mut()()
    }
}

#[derive(Default)]
struct Wakes(AtomicUsize);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}
