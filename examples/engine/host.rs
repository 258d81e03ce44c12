//! One thread polls the engine. Whatever can block runs on another, and comes back as an input.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use syncrep::driver::{Config, Error, Leader};
use syncrep::engine::{Action, Answer, Call, Engine, Event, Link, Request, SharedBytes};

use crate::storage::Storage;

const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE_BEFORE_FOLLOWING: Duration = Duration::from_millis(50);

pub enum Input {
    TakeOver(Sender<Result<Leader, Error>>),
    ShutDown,
    Follow,
    Woken,
    Accepted(TcpStream),
    Dialled(Link, io::Result<TcpStream>),
    Received(Link, io::Result<Vec<u8>>),
    Sent(Link, io::Result<()>),
    Answered(Call, io::Result<Answer>),
}

pub struct Host {
    engine: Engine,
    storage: Storage,
    addresses: HashMap<String, SocketAddr>,
    inputs: Sender<Input>,
    /// `None` while it is being dialled.
    links: HashMap<Link, Option<LinkThreads>>,
    following: Request,
    take_overs: HashMap<Request, Sender<Result<Leader, Error>>>,
}

/// One reads when it is asked to, and the other writes what it is given.
type LinkThreads = (Sender<()>, Sender<SharedBytes>);

struct WakeHost(Sender<Input>);

impl Wake for WakeHost {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(Input::Woken);
    }
}

impl Host {
    pub fn spawn(
        name: &str,
        storage: &Storage,
        listener: TcpListener,
        addresses: HashMap<String, SocketAddr>,
    ) -> Result<Sender<Input>, Error> {
        let mut engine = Engine::new(name, Config::default(), Instant::now())?;
        let ((inputs, received), following) = (mpsc::channel(), engine.follow());
        let (storage, links, take_overs) = (storage.clone(), HashMap::new(), HashMap::new());
        let host = Self {
            engine,
            storage,
            addresses,
            inputs: inputs.clone(),
            links,
            following,
            take_overs,
        };
        let accepted = inputs.clone();
        thread::spawn(move || {
            listener.incoming().flatten().try_for_each(|it| accepted.send(Input::Accepted(it)))
        });
        thread::spawn(move || host.run(&received));
        Ok(inputs)
    }

    fn run(mut self, inputs: &Receiver<Input>) {
        let waker = Waker::from(Arc::new(WakeHost(self.inputs.clone())));
        loop {
            match self.engine.poll(Instant::now(), &waker) {
                Action::Sleep(deadline) => {
                    let time = deadline
                        .map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
                    // All that has come goes in together, so that it shares a sync.
                    inputs
                        .recv_timeout(time)
                        .into_iter()
                        .chain(inputs.try_iter())
                        .for_each(|it| self.take(it));
                }
                Action::Yield => {
                    thread::yield_now();
                    inputs.try_iter().for_each(|it| self.take(it));
                }
                Action::Stopped(_) => return,
                action => self.carry_out(action),
            }
        }
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Call(call, task) => {
                let storage = self.storage.clone();
                self.meanwhile(move || {
                    let answer = std::panic::catch_unwind(|| storage.perform(task));
                    Input::Answered(
                        call,
                        answer.unwrap_or_else(|_| Err(io::Error::other("it panicked"))),
                    )
                });
            }
            Action::Dial { link, node, .. } => {
                let address =
                    self.addresses.get(&node).copied().ok_or(io::ErrorKind::NotFound.into());
                self.links.insert(link, None);
                self.meanwhile(move || {
                    Input::Dialled(
                        link,
                        address.and_then(|it| TcpStream::connect_timeout(&it, PATIENCE)),
                    )
                });
            }
            Action::Receive(link) => {
                _ = self.links[&link].as_ref().map(|(reads, _)| reads.send(()))
            }
            Action::Send(link, bytes) => {
                drop(self.links[&link].as_ref().map(|(_, writes)| writes.send(bytes)))
            }
            Action::Close(link, last) => {
                drop(self.links.remove(&link).flatten().map(|(_, writes)| writes.send(last)))
            }
            Action::Finished(request, _) if request == self.following => self.meanwhile(|| {
                thread::sleep(PAUSE_BEFORE_FOLLOWING);
                Input::Follow
            }),
            Action::Finished(request, outcome) => {
                let asker = self.take_overs.remove(&request).zip(outcome.transpose());
                drop(asker.map(|(asker, leader)| asker.send(leader)));
            }
            // The answer to a call that was abandoned is ignored.
            Action::Abandon(_)
            | Action::Opened
            | Action::Yield
            | Action::Sleep(_)
            | Action::Readable(..)
            | Action::Stopped(_) => {}
        }
    }

    fn meanwhile(&self, work: impl FnOnce() -> Input + Send + 'static) {
        let inputs = self.inputs.clone();
        thread::spawn(move || inputs.send(work()));
    }

    fn take(&mut self, input: Input) {
        let now = Instant::now();
        match input {
            Input::TakeOver(asker) => drop(self.take_overs.insert(self.engine.take_over(), asker)),
            Input::ShutDown => self.engine.shut_down(now),
            Input::Follow => self.following = self.engine.follow(),
            Input::Woken => {}
            Input::Accepted(stream) => {
                let (_, link) = self.engine.serve(None, now);
                self.attach(link, stream);
            }
            Input::Dialled(link, _) if !self.links.contains_key(&link) => {}
            Input::Dialled(link, Ok(stream)) => {
                self.attach(link, stream);
                self.engine.handle(Event::Connected(link), now);
            }
            Input::Received(link, Ok(bytes)) => {
                self.engine.handle(Event::Received(link, &bytes), now)
            }
            Input::Sent(link, Ok(())) => self.engine.handle(Event::Sent(link), now),
            Input::Dialled(link, Err(error))
            | Input::Received(link, Err(error))
            | Input::Sent(link, Err(error)) => {
                self.engine.handle(Event::Broken(link, error), now);
            }
            Input::Answered(call, answer) => self.engine.handle(Event::Answered(call, answer), now),
        }
    }

    fn attach(&mut self, link: Link, stream: TcpStream) {
        let _ = (stream.set_nodelay(true), stream.set_write_timeout(Some(PATIENCE)));
        let ((reads, asked), (writes, given)) = (mpsc::channel(), mpsc::channel::<SharedBytes>());
        self.links.insert(link, Some((reads, writes)));
        let (reader, inputs) = (Arc::new(stream), self.inputs.clone());
        let (writer, outcomes) = (Arc::clone(&reader), inputs.clone());
        thread::spawn(move || {
            let mut buffer = vec![0; 64 * 1024];
            for () in asked {
                let bytes = (&*reader).read(&mut buffer).map(|length| buffer[..length].to_vec());
                let _ = inputs.send(Input::Received(link, bytes));
            }
        });
        thread::spawn(move || {
            for bytes in given {
                let _ = outcomes.send(Input::Sent(link, (&*writer).write_all(&bytes)));
            }
            // This also ends a read that is under way.
            writer.shutdown(Shutdown::Both)
        });
    }
}
