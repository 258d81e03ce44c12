//! An etcd cluster on loopback. Dropping it kills its members.

use std::path::Path;
use std::process::Stdio;

use syncrep_etcd::EtcdStore;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::servers::{free_addresses, once_ready, program};

pub struct Etcd {
    members: Vec<(Command, Child)>,
    pub urls: Vec<String>,
    _directory: TempDir,
}

impl Etcd {
    pub async fn start<const N: usize>() -> Self {
        let etcd = Self::spawn::<N>(None);
        once_ready(async || EtcdStore::connect(&etcd.urls, "key", None).await).await;
        etcd
    }

    /// With a directory of `certificates`, it takes only clients that have one from there.
    pub fn spawn<const N: usize>(certificates: Option<&Path>) -> Self {
        let (directory, [clients, peers]) = (tempfile::tempdir().unwrap(), two_each::<N>());
        let scheme = if certificates.is_some() { "https" } else { "http" };
        let urls = Vec::from_iter(clients.iter().map(|address| format!("{scheme}://{address}")));
        let all = Vec::from_iter((0..N).map(|index| format!("m{index}=http://{}", peers[index])));
        let member = |index: usize| {
            let (mut command, peer) =
                (Command::new(program("etcd", "etcd")), format!("http://{}", peers[index]));
            command.current_dir(certificates.unwrap_or(directory.path()));
            command.args(["--name", &format!("m{index}"), "--initial-cluster", &all.join(",")]);
            command.args([
                "--listen-client-urls",
                &urls[index],
                "--advertise-client-urls",
                &urls[index],
            ]);
            command.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
            command.arg("--data-dir").arg(directory.path().join(index.to_string()));
            if certificates.is_some() {
                command.args(["--cert-file", "etcd.pem", "--key-file", "etcd.key"]);
                command.args(["--client-cert-auth", "--trusted-ca-file", "etcd-ca.pem"]);
            }
            let child = command.stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
            (command, child)
        };
        Self { members: (0..N).map(member).collect(), urls, _directory: directory }
    }

    /// It keeps its port, and answers nothing.
    pub async fn signal(&self, member: usize, signal: &str) {
        let id = self.members[member].1.id().unwrap().to_string();
        let kill = Command::new("sh").args(["-c", "kill -s $0 $1", signal, &id]).status();
        assert!(kill.await.unwrap().success());
    }

    pub async fn restart(&mut self, member: usize) {
        let (command, child) = &mut self.members[member];
        child.kill().await.unwrap();
        *child = command.spawn().unwrap();
    }
}

fn two_each<const N: usize>() -> [Vec<String>; 2] {
    let addresses = free_addresses::<6>();
    [addresses[..N].to_vec(), addresses[3..][..N].to_vec()]
}
