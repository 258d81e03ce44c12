//! The shipped alert rules, which `promtool` runs on what clusters report in health and in each outage.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};
use syncrep::driver::{ClusterStatus, Config};
use syncrep::failover::ClusterRecord;

use crate::rig::*;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const INTERVAL: Duration = Duration::from_secs(15);
const SCRAPES: usize = 32;
/// The outage begins just before this one.
const FIRST_BAD: usize = 4;
const THREE: &[&str] = &["a", "b", "c"];

/// Only the first of `names` may lead, unless `all_lead`. A client commits now and then.
async fn start(policies: &[&str], names: &[&str], all_lead: bool) -> Cluster {
    let (mut cluster, mut policies) = (Cluster::default(), policies.iter().map(|it| policy(it)));
    let preferred = policies.next().unwrap();
    ClusterRecord::create_with_fallbacks(&cluster.record, "test", preferred, policies)
        .await
        .unwrap();
    for (index, name) in names.iter().enumerate() {
        cluster.config = Config::default()
            .failover_timeout(3 * MOMENT)
            .priority((all_lead || index == 0).into());
        cluster.run(name, Disk::default()).await;
        let node = cluster.node(name);
        tokio::spawn(async move {
            while let Ok(leader) = node.elected().await {
                let _ = leader.submit(b"x").await;
                sleep(MOMENT).await;
            }
        });
    }
    sleep(INTERVAL).await;
    cluster
}

/// Gives a test of `promtool`'s: these alerts fire at some time, and no others. `harm` gets the number of each
/// scrape since the outage began.
async fn record(cluster: Cluster, expected: &[&str], harm: impl AsyncFn(&Cluster, usize)) -> Value {
    let mut series = BTreeMap::<String, Vec<String>>::new();
    for scrape in 0..SCRAPES {
        if let Some(step) = scrape.checked_sub(FIRST_BAD) {
            harm(&cluster, step).await;
        }
        sleep(INTERVAL).await;
        for node in cluster.nodes() {
            let text = ClusterStatus::metrics([node.status().await.unwrap()]).unwrap();
            for line in text.lines().filter(|line| !line.starts_with('#')) {
                let (name, value) = line.rsplit_once(' ').unwrap();
                let values = series.entry(name.into()).or_insert(vec!["stale".into(); SCRAPES]);
                values[scrape] = value.into();
            }
        }
    }
    let input = series.iter().map(|(name, all)| json!({"series": name, "values": all.join(" ")}));
    let fired = |name| json!({"labels": format!("{{alertname=\"Syncrep{name}\"}}"), "value": 1});
    json!({
        "interval": "15s",
        "input_series": Vec::from_iter(input),
        "promql_expr_test": [{
            "expr": "max by (alertname) (max_over_time(ALERTS{alertstate=\"firing\"}[1h]))",
            "eval_time": format!("{}s", (SCRAPES - 1) * 15),
            "exp_samples": Vec::from_iter(expected.iter().map(fired)),
        }],
    })
}

fn once(harm: impl AsyncFn(&Cluster)) -> impl AsyncFn(&Cluster, usize) {
    async move |cluster, step| {
        if step == 0 {
            harm(cluster).await
        }
    }
}

fn killing(names: &[&str]) -> impl AsyncFn(&Cluster, usize) {
    once(async move |cluster| {
        for name in names {
            cluster.kill(name).await;
        }
    })
}

#[tokio::test(start_paused = true)]
#[ignore = "it needs promtool: scripts/test runs it"]
async fn the_alerts_are_silent_in_health_and_name_each_outage() {
    let usual = async || start(&[ALL], THREE, true).await;
    let restarts = async |cluster: &Cluster, step: usize| {
        if let Some(name) = THREE.get(step) {
            let disk = cluster.kill(name).await;
            sleep(5 * MOMENT).await;
            cluster.run(name, disk).await;
        }
    };
    let hand_overs = async |cluster: &Cluster, step: usize| {
        cluster.node(THREE[step % 3]).hand_over(THREE[(step + 1) % 3]).await.unwrap();
    };
    let store_down = once(async |it| THREE.iter().for_each(|name| it.silence(name, &["store"])));
    let cut_off = once(async |it| it.silence("a", &["b", "c", "store"]));
    let hung_disk = || once(async |it| it.disk("a").faults.set(&[Op::Sync], Fault::Hangs));
    let slow_link = once(async |it| it.path("a", "c").set(&[Op::Carry], Fault::Takes(MOMENT / 5)));
    let flood = async |cluster: &Cluster, step| {
        slow_link(cluster, step).await;
        cluster.node("a").leader().unwrap().commit(&[0; 100_000]).await.unwrap();
    };
    let five = start(&["ANY 2 (a, b, c, d, e)"], &["a", "b", "c", "d", "e"], true).await;
    let tests = [
        record(five, &["NodeAbsent"], killing(&["a"])).await,
        record(usual().await, &[], killing(&[])).await,
        record(usual().await, &[], restarts).await,
        record(usual().await, &["NodeAbsent", "NoRedundancy"], killing(&["c"])).await,
        record(usual().await, &["NodeAbsent", "QuorumLost"], killing(&["b", "c"])).await,
        record(usual().await, &["NoPrimary"], killing(&["a", "b"])).await,
        record(usual().await, &["ClusterUnseen"], killing(THREE)).await,
        record(usual().await, &["StoreUnreachable", "NoRedundancy"], store_down).await,
        record(usual().await, &["StoreUnreachable", "NodeAbsent", "NoRedundancy"], cut_off).await,
        record(usual().await, &["NodeAbsent", "NoRedundancy"], hung_disk()).await,
        record(usual().await, &["NodeLagging"], flood).await,
        record(usual().await, &["FailoversRepeat"], hand_overs).await,
        record(start(&[ALL], THREE, false).await, &["CommitsStalled"], hung_disk()).await,
        record(
            start(&["ANY 2 (a, b, c)", ALL], THREE, true).await,
            &["FallenBack", "NodeAbsent", "NoRedundancy"],
            killing(&["c"]),
        )
        .await,
    ];
    let rules = format!("{ROOT}/docs/alerts.yml");
    let file = tempfile::NamedTempFile::new().unwrap();
    let all = json!({"rule_files": [&rules], "evaluation_interval": "15s", "tests": tests});
    serde_json::to_writer(std::io::BufWriter::new(file.as_file()), &all).unwrap();
    let mut promtool = Command::new(format!("{ROOT}/scripts/promtool"));
    assert!(promtool.args(["test", "rules"]).arg(file.path()).status().unwrap().success());

    let text = std::fs::read_to_string(rules).unwrap();
    for alert in text.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(all.to_string().contains(alert), "no outage fires {alert}");
    }
}
