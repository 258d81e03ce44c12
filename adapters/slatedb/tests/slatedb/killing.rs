//! Nodes as processes, whose primary gets `kill -9` under load.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use syncrep::driver::{Config, Log};
use syncrep_slatedb::slatedb::Settings;
use syncrep_slatedb::slatedb::config::CompactorOptions;
use syncrep_slatedb::slatedb::object_store::local::LocalFileSystem;

use crate::rig::{self, NAMES};

const TEST: &str = "killing::every_durable_write_is_on_the_next_primary";
const NODE: &str = "SYNCREP_TEST_NODE";

/// Prints each key that it finds as it opens the database, and each that becomes durable.
async fn run_node(name: &str, directory: &Path) {
    let config = Config::default().retained_bytes(1 << 16);
    let (wal, _network) = rig::connect(directory, rig::open(directory, name, config).await).await;
    let tables = Arc::new(LocalFileSystem::new_with_prefix(directory).unwrap().with_fsync(true));
    let compactor =
        CompactorOptions { poll_interval: Duration::from_millis(100), ..Default::default() };
    let settings = Settings {
        l0_sst_size_bytes: 1 << 20,
        l0_max_ssts: 64,
        l0_max_ssts_per_key: 64,
        compactor_options: Some(compactor),
        ..Settings::default()
    };
    loop {
        let db =
            wal.lead("db", tables.clone(), |it| it.with_settings(settings.clone())).await.unwrap();
        let mut rows = db.scan(..).await.unwrap();
        while let Some(row) = rows.next().await.unwrap() {
            assert_eq!(row.value, row.key.repeat(100));
            println!("has {}", String::from_utf8_lossy(&row.key));
        }
        println!("leads {}", wal.node().log().start().await.unwrap().get());
        let epoch = db.status().current_manifest.writer_epoch();
        let write = async |writer: usize| {
            for key in (0..).map(|number| format!("{epoch}-{writer}-{number}")) {
                let Ok(written) = db.put(&key, key.repeat(100)).await else { return };
                let Ok(()) = written.await_durable().await else { return };
                println!("durable {key}");
            }
        };
        futures_util::future::join_all((0..16).map(write)).await;
    }
}

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_durable_write_is_on_the_next_primary() {
    if let Ok(node) = std::env::var(NODE) {
        let (name, directory) = node.split_once(' ').unwrap();
        return run_node(name, directory.as_ref()).await;
    }
    let rounds = std::env::var("SYNCREP_FAILOVER_ROUNDS").map_or(6, |it| it.parse().unwrap());
    let (directory, (lines, heard)) = (rig::create("ANY 1 (a, b, c)").await, mpsc::channel());
    let start = |name: &'static str| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .args([TEST, "--exact", "--nocapture"])
            .env(NODE, format!("{name} {}", directory.path().display()));
        let (mut child, lines) = (command.stdout(Stdio::piped()).spawn().unwrap(), lines.clone());
        let output = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let reader =
            std::thread::spawn(move || output.for_each(|line| drop(lines.send((name, line)))));
        (Process(child), reader)
    };
    let mut nodes = BTreeMap::from(NAMES.map(|name| (name, start(name))));

    let (mut durable, mut found) = (BTreeSet::new(), BTreeSet::new());
    let (mut round, mut goal, mut is_trimmed) = (0, None, false);
    loop {
        // The limit only turns a hang into a failure.
        let (name, line) = heard.recv_timeout(Duration::from_secs(120)).unwrap();
        match line.split_once(' ') {
            Some(("has", key)) => _ = found.insert(key.to_owned()),
            Some(("durable", key)) => _ = durable.insert(key.to_owned()),
            Some(("leads", log_start)) => {
                assert_eq!(
                    Vec::from_iter(durable.difference(&std::mem::take(&mut found))),
                    [""; 0]
                );
                is_trimmed |= log_start != "0";
                if round == rounds {
                    break;
                }
                goal = Some(durable.len() + 700 + 300 * (round % 5));
            }
            _ => {}
        }
        if goal.take_if(|goal| durable.len() >= *goal).is_some() {
            // Every third time the whole cluster dies. Otherwise the primary loses its disk too.
            let killed = if round % 3 == 2 { NAMES.to_vec() } else { vec![name] };
            for (process, reader) in killed.iter().map(|name| nodes.remove(name).unwrap()) {
                drop(process);
                reader.join().unwrap();
            }
            if round % 3 == 0 {
                std::fs::remove_dir_all(directory.path().join(name)).unwrap();
            }
            nodes.extend(killed.into_iter().map(|name| (name, start(name))));
            round += 1;
        }
    }
    assert!(is_trimmed);
    println!("{} durable writes survived {rounds} kills", durable.len());
}
