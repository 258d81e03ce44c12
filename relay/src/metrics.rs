//! The status in Prometheus's text format, over as much HTTP as a scraper needs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use syncrep::prometheus::Exporter;
use syncrep::{Level, StandbyStatus, SyncState};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::downstream::accept;
use crate::relay::Relay;
use crate::report::Report;

pub async fn serve(listener: TcpListener, relay: Arc<Relay>) {
    let (scrapers, exporter) = (Arc::new(Semaphore::new(8)), Arc::new(Mutex::new(Exporter::new())));
    loop {
        let ((socket, _), relay) = (accept(&listener).await, Arc::clone(&relay));
        if let Ok(permit) = Arc::clone(&scrapers).try_acquire_owned() {
            let exporter = Arc::clone(&exporter);
            tokio::spawn(async move {
                let _ =
                    tokio::time::timeout(Duration::from_secs(5), answer(socket, &relay, &exporter))
                        .await;
                drop(permit);
            });
        }
    }
}

/// Every path gets the metrics.
async fn answer(mut socket: TcpStream, relay: &Relay, exporter: &Mutex<Exporter>) -> Result<()> {
    let mut request = BufReader::new((&mut socket).take(8192)).lines();
    ensure!(request.next_line().await?.is_some_and(|line| line.starts_with("GET ")));
    while request.next_line().await?.is_some_and(|line| !line.is_empty()) {}
    let report = Report::of(relay);
    let body = render(&report) + &exporter.lock().encode([report.status])?;
    let kind = format!("Content-Type: {}\r\nConnection: close", Exporter::CONTENT_TYPE);
    let response =
        format!("HTTP/1.1 200 OK\r\n{kind}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    Ok(socket.write_all(response.as_bytes()).await?)
}

fn gauge(
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (String, impl ToString)>,
) -> String {
    let name = format!("syncrep_relay_{name}");
    let line = |(labels, value): (String, _)| match (labels.as_str(), ToString::to_string(&value)) {
        ("", value) => format!("{name} {value}\n"),
        (labels, value) => format!("{name}{{{labels}}} {value}\n"),
    };
    let lines: String = samples.into_iter().map(line).collect();
    format!("# HELP {name} {help}\n# TYPE {name} gauge\n{lines}")
}

fn render(report: &Report) -> String {
    let status = &report.status;
    let who = |row: &StandbyStatus| {
        let name = row.name().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        format!("name=\"{name}\",connection=\"{}\"", row.snapshot().connection())
    };
    let rows = status.standbys().iter();
    let by_level = rows.clone().flat_map(|row| {
        Level::ALL.map(|level| (format!("{},level=\"{level}\"", who(row)), row, level))
    });
    let one = |value: u64| [(String::new(), value)];
    [
        gauge(
            "upstream_streaming",
            "1 while WAL is coming in.",
            one(report.upstream_problem.is_none().into()),
        ),
        gauge("wal_end_bytes", "The end of the stored WAL.", one(status.wal_end().get())),
        gauge("wal_start_bytes", "The start of the stored WAL.", one(report.oldest_wal.get())),
        gauge(
            "confirmed_bytes",
            "The position that the policy has confirmed.",
            Level::ALL
                .map(|level| (format!("level=\"{level}\""), status.watermarks().get(level).get())),
        ),
        gauge(
            "standby_synchronous",
            "1 if the standby counts towards the policy.",
            rows.map(|row| (who(row), u8::from(row.sync_state() >= SyncState::Quorum))),
        ),
        gauge(
            "standby_position_bytes",
            "The standby's last reply.",
            by_level
                .clone()
                .map(|(labels, row, level)| (labels, row.snapshot().positions().get(level).get())),
        ),
        gauge(
            "standby_lag_seconds",
            "How long recent WAL took to be acknowledged.",
            by_level
                .filter_map(|(labels, row, level)| Some((labels, row.lag(level)?.as_secs_f64()))),
        ),
        gauge(
            "slot_lost",
            "1 if the replication slot's WAL has been given up.",
            report
                .slots
                .iter()
                .map(|slot| (format!("slot=\"{}\"", slot.name()), u8::from(slot.is_lost()))),
        ),
    ]
    .concat()
}
