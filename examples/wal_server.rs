//! A WAL server on std threads and TCP, with group commit and three standbys.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::{ops::Range, thread, time::Duration};

use syncrep::blocking::{Config, Wal, WalReceiver, WalServer};
use syncrep::{Level, Lsn, Policy, SyncRep};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Debug)]
pub struct FileWal(File, PathBuf);

impl FileWal {
    pub fn open(directory: &Path, name: &str) -> io::Result<Self> {
        let file = File::options().create(true).append(true).open(directory.join(name))?;
        File::open(directory)?.sync_all()?;
        Ok(Self(file, directory.join(name)))
    }
}

impl Wal for FileWal {
    fn span(&self) -> io::Result<Range<Lsn>> {
        Ok(Lsn::ZERO..Lsn::new(self.0.metadata()?.len()))
    }

    fn read(&self, start: Lsn, buffer: &mut [u8]) -> io::Result<()> {
        let mut file = File::open(&self.1)?;
        file.seek(SeekFrom::Start(start.get()))?;
        file.read_exact(buffer)
    }

    fn append(&self, bytes: &[u8]) -> io::Result<()> {
        (&self.0).write_all(bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync_data()
    }
}

/// Starts the primary, and returns the address that its standbys connect to.
pub fn primary<W: Wal>(
    wal: W,
    policy: Policy,
    config: Config,
) -> Result<(WalServer<W>, SocketAddr)> {
    let server = WalServer::new(&SyncRep::new(policy, wal.span()?.end, 10)?, wal, config)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let started = (server.clone(), listener.local_addr()?);
    thread::spawn(move || {
        for (socket, server) in listener.incoming().flatten().zip(std::iter::repeat(server)) {
            thread::spawn(move || {
                server.serve(socket).inspect_err(|why| eprintln!("sender: {why}"))
            });
        }
    });
    Ok(started)
}

/// Returns once `record` may be acknowledged to the client.
pub fn commit(server: &WalServer<impl Wal>, record: &[u8]) -> Result<Lsn> {
    let end = server.append(record)?;
    Ok(server.rep().wait(end, Level::Flush).block()?.lsn())
}

/// Follows the primary until that shuts down, and reconnects whenever the connection is lost.
pub fn standby(name: &str, wal: impl Wal, primary: SocketAddr, config: Config) {
    let mut receiver = WalReceiver::new(name, wal, config);
    let mut follow = || -> Result<()> { Ok(receiver.follow(TcpStream::connect(primary)?)?) };
    while let Err(why) = follow() {
        eprintln!("{name}: {why}");
        thread::sleep(Duration::from_millis(100));
    }
}

fn main() -> Result<()> {
    let directory = std::env::temp_dir().join(format!("wal_server.{}", std::process::id()));
    fs::create_dir(&directory)?;
    let open = |name| FileWal::open(&directory, name);
    let policy = "ANY 2 (a, b, c)".parse()?;
    let (server, address) = primary(open("primary")?, policy, Config::default())?;
    for name in ["a", "b", "c"] {
        let wal = open(name)?;
        thread::spawn(move || standby(name, wal, address, Config::default()));
    }

    let client = || (0..100).try_for_each(|_| commit(&server, b"a record\n").map(drop));
    thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(client)).into_iter().try_for_each(|it| it.join().unwrap())
    })?;
    println!("800 commits are on two standbys\n{}", server.rep().status());
    server.shut_down(Duration::from_secs(5));
    Ok(fs::remove_dir_all(&directory)?)
}
