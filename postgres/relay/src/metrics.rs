//! Metrics and the readiness check, over as much HTTP as a scraper needs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, prometheus_text};
use prometheus_client::registry::Registry;
use syncrep::prometheus::Exporter;
use syncrep_postgres::report::{Labels, gauge};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::listener::accept;
use crate::relay::Relay;
use crate::report::Report;

/// Anybody may scrape, so this bounds how often they can make us connect to the primary.
const SETTINGS_AGE: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, relay: Arc<Relay>) {
    let scrapers = Arc::new(Semaphore::new(8));
    let exporter = Arc::new(Mutex::new(Exporter::new()));
    loop {
        let (socket, _) = accept(&listener).await;
        let Ok(permit) = Arc::clone(&scrapers).try_acquire_owned() else { continue };
        let (relay, exporter) = (Arc::clone(&relay), Arc::clone(&exporter));
        tokio::spawn(async move {
            let answer = answer(socket, &relay, &exporter);
            let _ = tokio::time::timeout(Duration::from_secs(5), answer).await;
            drop(permit);
        });
    }
}

/// Every path but `/ready` gets the metrics.
async fn answer(mut socket: TcpStream, relay: &Relay, exporter: &Mutex<Exporter>) -> Result<()> {
    let mut request = BufReader::new((&mut socket).take(8192)).lines();
    let first = request.next_line().await?.unwrap_or_default();
    let (method, target) = first.split_once(' ').context("this is not HTTP")?;
    anyhow::ensure!(["GET", "HEAD", "OPTIONS"].contains(&method));
    while request.next_line().await?.is_some_and(|line| !line.is_empty()) {}

    let report = Report::of(relay, SETTINGS_AGE).await;
    let path = target.split([' ', '?']).next().unwrap_or_default().trim_end_matches('/');
    let (code, body) = match (path, &report.why_not_ready) {
        ("/ready", Some(why)) => {
            ("503 Service Unavailable", format!("commits cannot proceed: {why}\n"))
        }
        ("/ready", None) => {
            let warning = report.why_unprotected.map(|why| format!("warning: {why}\n"));
            ("200 OK", format!("commits can proceed\n{}", warning.unwrap_or_default()))
        }
        _ => ("200 OK", render(report, &mut exporter.lock())?),
    };
    let (kind, length) = (Exporter::CONTENT_TYPE, body.len());
    let headers = format!("Content-Type: {kind}\r\nConnection: close\r\nContent-Length: {length}");
    let body = if method == "HEAD" { "" } else { &body };
    Ok(socket.write_all(format!("HTTP/1.1 {code}\r\n{headers}\r\n\r\n{body}").as_bytes()).await?)
}

fn render(report: Report, exporter: &mut Exporter) -> Result<String> {
    let (of_library, mut text) = (exporter.encode([report.status.clone()])?, String::new());
    let mut registry = Registry::with_prefix("syncrep_relay");
    registry.register_collector(Box::new(OwnMetrics(report)));
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text + &of_library)
}

struct OwnMetrics(Report);

impl fmt::Debug for OwnMetrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OwnMetrics").finish_non_exhaustive()
    }
}

impl Collector for OwnMetrics {
    fn encode(&self, mut out: DescriptorEncoder<'_>) -> fmt::Result {
        let (report, out) = (&self.0, &mut out);
        let is_streaming = report.upstream_problem.is_none();
        let is_protected = is_streaming && report.why_unprotected.is_none();
        for (name, help, value) in [
            ("ready", "1 while commits can proceed.", report.why_not_ready.is_none().into()),
            (
                "primary_waits",
                "1 while the primary is known to wait for the relay.",
                is_protected.into(),
            ),
            ("upstream_streaming", "1 while WAL is coming in.", is_streaming.into()),
            ("timeline", "The timeline that is followed.", report.timeline.into()),
            ("wal_start_bytes", "The start of the stored WAL.", report.oldest_wal.get()),
            (
                "refused_standbys",
                "The standbys that have another history.",
                report.refused.len() as u64,
            ),
        ] {
            gauge(out, name, help, [(Labels::new(), value)])?;
        }
        let slots = report.slots.iter();
        let lost =
            slots.map(|slot| (vec![("slot", slot.name().into())], u64::from(slot.is_lost())));
        gauge(out, "slot_lost", "1 if the replication slot's WAL has been given up.", lost)
    }
}
