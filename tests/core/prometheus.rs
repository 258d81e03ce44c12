//! From a status to Prometheus's text.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

use support::*;
use syncrep::prometheus::Exporter;
use syncrep::sender::{Config, Output, Sender, StandbyMessage};
use syncrep::{Lsn, Standby, Status, SyncRep, limits};

/// Each series, without the prefix, and its value.
fn scrape(
    exporter: &mut Exporter,
    statuses: impl IntoIterator<Item = Status>,
) -> BTreeMap<String, f64> {
    let (text, mut series) = (exporter.encode(statuses).unwrap(), BTreeMap::new());
    for line in text.lines().filter(|line| !line.starts_with('#')) {
        let (name, value) = line.strip_prefix("syncrep_").unwrap().rsplit_once(' ').unwrap();
        assert_eq!(series.insert(name.to_owned(), value.parse().unwrap()), None, "{line}");
    }
    series
}

fn of_standby(series: &BTreeMap<String, f64>, name: &str) -> Vec<f64> {
    let label = format!("standby=\"{name}\"");
    series.iter().filter(|(key, _)| key.contains(&label)).map(|(_, &value)| value).collect()
}

#[test]
fn every_figure_of_the_status_is_exported() {
    let (rep, start) = (SyncRep::new(policy("a"), Lsn::new(100), 4).unwrap(), Instant::now());
    let mut sender = Sender::new(&rep, Standby::new("a"), Config::default()).unwrap();
    sender.start(Lsn::new(100), start).unwrap();
    let _ = sender.poll(start, Output::Ready, Waker::noop());
    let (positions, time) = (positions(100, 90, 0), Default::default());
    let reply = StandbyMessage::Reply { positions, time, reply_requested: false };
    sender.receive(reply, start + Duration::from_secs(1)).unwrap();
    let _waiting = flush_wait(&rep, 95);
    flush_wait(&rep, 95).time_out().unwrap_err();

    let series = scrape(&mut Exporter::new(), [rep.status_at(start + Duration::from_millis(2500))]);
    let lines = series.iter().filter(|(_, value)| **value != 0.0).map(|(k, v)| format!("{k} {v}"));
    let expected = r#"commits_waiting{level="flush"} 1
confirmed_bytes{level="flush"} 90
confirmed_bytes{level="write"} 100
policy_version 1
quorum{level="flush"} 1
quorum{level="write"} 1
standby_connections{standby="a"} 1
standby_lag_seconds{standby="a",level="flush"} 2.5
standby_position_bytes{standby="a",level="flush"} 90
standby_position_bytes{standby="a",level="write"} 100
standby_since_last_reply_seconds{standby="a"} 1.5
standby_synchronous{standby="a"} 1
unconfirmed_bytes{level="apply"} 100
unconfirmed_bytes{level="flush"} 10
waits_total{level="flush",outcome="timed_out"} 1
wal_end_bytes 100"#;
    assert_eq!(Vec::from_iter(lines).join("\n"), expected);
}

#[test]
fn a_standby_keeps_its_series_and_reads_zero_while_it_is_absent() {
    let (rep, exporter) = (coordinator("ANY 1 (Listed)"), &mut Exporter::new());
    assert_eq!(of_standby(&scrape(exporter, [rep.status()]), "listed"), [0.0; 9]);

    let first = ["LISTED", "other"].map(|name| connect_at(&rep, name, 10));
    let connected = scrape(exporter, [rep.status()]);
    let second = connect_at(&rep, "listed", 20);
    let overlapping = scrape(exporter, [rep.status()]);
    assert_eq!(overlapping[r#"standby_connections{standby="listed"}"#], 2.0);
    assert_eq!(overlapping[r#"standby_position_bytes{standby="listed",level="flush"}"#], 20.0);

    drop((first, second));
    let absent = scrape(exporter, [rep.status()]);
    assert_eq!([of_standby(&absent, "listed"), of_standby(&absent, "other")], [[0.0; 9]; 2]);
    assert_eq!([connected["absent_members"], absent["absent_members"]], [0.0, 1.0]);
    assert!(connected.keys().eq(overlapping.keys()) && connected.keys().eq(absent.keys()));
}

#[test]
fn copies_that_share_a_name_are_told_apart() {
    let (rep, exporter) = (coordinator("ANY 2 (walreceiver)"), &mut Exporter::new());
    let copy = |host| rep.register(Standby::new("walreceiver").identity(host)).unwrap();
    let copies = ["x", "y"].map(copy);
    let connected = scrape(exporter, [rep.status()]);
    assert_eq!(connected[r#"standby_connections{standby="walreceiver",identity="y"}"#], 1.0);
    drop(copies);
    assert_eq!(of_standby(&scrape(exporter, [rep.status()]), "walreceiver"), [0.0; 18]);
}

#[test]
fn logs_are_told_apart_and_names_stay_text() {
    let log = |name| SyncRep::named(name, policy("\"a\\\"\"\n\""), Lsn::MAX, 4).unwrap().status();
    let series = scrape(&mut Exporter::new(), [log("x"), log("y\"} 1\n")]);
    assert!(series.contains_key(r#"standby_connections{log="x",standby="a\\\"\n"}"#));
    assert_eq!(series[r#"wal_end_bytes{log="y\"} 1\n"}"#], u64::MAX as f64);
    for name in ["", "x"] {
        let error = Exporter::new().encode([log(name), log(name)]).unwrap_err().to_string();
        assert!(error.starts_with(&format!("two logs are called {name:?}")), "{error}");
    }
}

#[test]
fn passing_strangers_are_forgotten_oldest_first_and_members_never() {
    let rep = SyncRep::new(policy("member"), Lsn::MAX, 200).unwrap();
    let (exporter, member) = (&mut Exporter::new(), connect(&rep, "member"));
    scrape(exporter, [rep.status()]);
    drop(member);
    for round in 0..4 {
        let _strangers = Vec::from_iter((0..128).map(|n| connect(&rep, &format!("s{round}_{n}"))));
        scrape(exporter, [rep.status()]);
    }
    let series = scrape(exporter, [rep.status()]);
    let standbys = series.keys().filter(|key| key.starts_with("standby_connections")).count();
    assert_eq!(standbys, limits::DEPARTED_STANDBYS + 1);
    assert_eq!(["member", "s1_0", "s2_0"].map(|name| of_standby(&series, name).len()), [9, 0, 9]);
}

#[test]
fn no_name_can_act_on_a_terminal_or_be_taken_for_another() {
    let rep = SyncRep::named("\x1b[2J", policy("\"\x07\""), Lsn::MAX, 4).unwrap();
    let names = ["\x1b[2j\r\u{202e}", r"\u{1b}[2j\u{d}\u{202e}"];
    let _senders = names.map(|name| rep.register(Standby::new(name).identity("\u{9b}")).unwrap());
    let series = scrape(&mut Exporter::new(), [rep.status()]);
    assert!(series.keys().all(|key| key.bytes().all(|byte| (b' '..=b'~').contains(&byte))));
    assert_eq!(of_standby(&series, r"\\u{1b}[2j\\u{d}\\u{202e}").len(), 9);
    assert_eq!(series.keys().filter(|key| key.starts_with("standby_connections")).count(), 3);
}
