//! Replicas as processes on loopback, for the soak and for the benchmarks that need them.
//!
//! A program starts copies of itself as nodes, and gives each its orders as lines. An answer starts
//! with `ok` or `error`. Any other line is news.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use rustix::time::{ClockId, clock_gettime};
use syncrep::driver::{Config, FileLog, Replica, StateMachine};
use syncrep::failover::{ClusterRecord, FileStore};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, ChildStdin, Command};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Whatever takes longer has stalled. It is well under the 100 s after which a node gives up on a stuck base.
pub const PATIENCE: Duration = Duration::from_secs(40);
/// How long a node may take to answer. A benchmark may order it to write a gigabyte.
const LONGEST_ORDER: Duration = Duration::from_secs(120);

/// In microseconds, on a clock that all processes share.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// The directory with the cluster's record, and with each node's files and address.
#[derive(Clone, Debug)]
pub struct Cluster(pub PathBuf);

impl Cluster {
    pub async fn create(directory: &Path, policy: &str) -> Result<Self> {
        let cluster = Self(directory.to_owned());
        ClusterRecord::create(&cluster.store(), "soak", policy.parse()?).await?;
        Ok(cluster)
    }

    /// The cluster and the name that this process was started with, if it is a node.
    pub fn of_this_node() -> Option<(Self, String)> {
        let mut arguments = std::env::args_os().skip(1);
        arguments.next().filter(|flag| flag == "--node")?;
        Some((Self(arguments.next()?.into()), arguments.next()?.into_string().ok()?))
    }

    fn store(&self) -> FileStore {
        FileStore::new(self.0.join("record"))
    }

    fn address_file(&self, name: &str) -> PathBuf {
        self.0.join(format!("{name}.address"))
    }

    /// Opens a replica that runs by itself.
    pub async fn open<M: StateMachine>(
        &self,
        name: &str,
        machine: M,
        config: Config,
    ) -> Result<Replica<M, FileLog, FileStore>> {
        let log = FileLog::open(self.0.join(name)).await?;
        let replica = Replica::open(name, log, self.store(), machine, config).await?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        std::fs::write(self.address_file(name), format!("{}\n", listener.local_addr()?))?;
        let node = replica.node().clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                tokio::spawn(node.serve(stream));
            }
        });
        let cluster = self.clone();
        tokio::spawn(replica.node().run(move |peer| cluster.dial(&peer)));
        Ok(replica)
    }

    fn dial(&self, peer: &str) -> impl Future<Output = io::Result<TcpStream>> + use<> {
        let line = std::fs::read_to_string(self.address_file(peer));
        async move {
            // One without its line's end is still being written.
            let address = line?.strip_suffix('\n').and_then(|text| text.parse::<SocketAddr>().ok());
            let stream = TcpStream::connect(address.ok_or(io::ErrorKind::NotFound)?).await?;
            stream.set_nodelay(true).map(|()| stream)
        }
    }

    /// Starts a node, whose news goes to `news`. Its messages go to `NAME.messages`.
    pub fn start(&self, name: &str, news: mpsc::UnboundedSender<String>) -> Result<Process> {
        let messages = self.0.join(format!("{name}.messages"));
        let mut child = Command::new(std::env::current_exe()?)
            .arg("--node")
            .arg(&self.0)
            .arg(name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(std::fs::File::create(messages)?)
            .kill_on_drop(true)
            .spawn()?;
        let (orders, output) =
            child.stdin.take().zip(child.stdout.take()).ok_or("it has no pipes")?;
        let (answer, answers) = mpsc::unbounded_channel();
        let listening = tokio::spawn(async move {
            let mut output = BufReader::new(output);
            let mut line = String::new();
            // A kill may cut the last line short.
            while output.read_line(&mut line).await.is_ok() && line.pop() == Some('\n') {
                let is_answer = line.starts_with("ok") || line.starts_with("error");
                let _ = if is_answer { &answer } else { &news }.send(std::mem::take(&mut line));
            }
        });
        Ok(Process {
            name: name.to_owned(),
            address_file: self.address_file(name),
            child,
            orders,
            answers,
            listening: Some(listening),
            is_frozen: false,
        })
    }
}

#[derive(Debug)]
pub struct Process {
    name: String,
    address_file: PathBuf,
    child: Child,
    orders: ChildStdin,
    answers: mpsc::UnboundedReceiver<String>,
    listening: Option<JoinHandle<()>>,
    is_frozen: bool,
}

impl Process {
    /// The inner error is the node's own answer.
    pub async fn try_ask(&mut self, order: &str) -> Result<std::result::Result<String, String>> {
        let name = &self.name;
        self.orders
            .write_all(format!("{order}\n").as_bytes())
            .await
            .map_err(|_| format!("{name} has exited"))?;
        let answer = tokio::time::timeout(LONGEST_ORDER, self.answers.recv()).await;
        let answer = answer.map_err(|_| format!("a stall: {name} does not answer {order:?}"))?;
        let answer = answer.ok_or_else(|| format!("{name} has exited"))?;
        Ok(answer.strip_prefix("ok ").map(String::from).ok_or(format!("{name}: {answer}")))
    }

    pub async fn ask(&mut self, order: &str) -> Result<String> {
        Ok(self.try_ask(order).await??)
    }

    pub fn is_running(&self) -> bool {
        self.child.id().is_some() && !self.is_frozen
    }

    /// To its peers, a frozen process is like one behind a network that drops every packet.
    pub fn set_frozen(&mut self, is_frozen: bool) -> Result<()> {
        let pid = self.child.id().and_then(|id| Pid::from_raw(id as i32)).ok_or("it is dead")?;
        self.is_frozen = is_frozen;
        Ok(kill_process(pid, if is_frozen { Signal::STOP } else { Signal::CONT })?)
    }

    /// With `kill -9`. Its address goes first, so that nobody dials a port that is no longer ours. All
    /// of its news has been passed on when this returns.
    pub async fn kill(&mut self) -> Result<()> {
        let _ = std::fs::remove_file(&self.address_file);
        self.child.kill().await?;
        Ok(self.listening.take().ok_or("it is dead")?.await?)
    }
}

/// Waits until one of the `nodes` that run answers `is leading` with `true`.
pub async fn leader_among(nodes: &mut [Process]) -> Result<usize> {
    let began = Instant::now();
    while began.elapsed() < PATIENCE {
        for (index, node) in nodes.iter_mut().enumerate() {
            if node.is_running() && node.ask("is leading").await? == "true" {
                return Ok(index);
            }
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Err("a stall: no node takes over".into())
}

/// Of the files in it. One that goes meanwhile is left out.
pub fn bytes_in(directory: &Path) -> io::Result<u64> {
    let sizes = std::fs::read_dir(directory)?.filter_map(|entry| entry.ok()?.metadata().ok());
    Ok(sizes.map(|metadata| metadata.len()).sum())
}

/// In a node: answers each order in turn, and exits when its parent has gone.
pub async fn obey(mut answer: impl AsyncFnMut(&[&str]) -> Result<String>) {
    let (order, mut orders) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        io::stdin().lines().map_while(io::Result::ok).for_each(|line| drop(order.send(line)));
        std::process::exit(0)
    });
    while let Some(line) = orders.recv().await {
        match answer(&Vec::from_iter(line.split(' '))).await {
            Ok(answer) => println!("ok {answer}"),
            Err(error) => println!("error {error}"),
        }
    }
}
