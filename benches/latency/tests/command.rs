//! What the command prints, writes and refuses. No test here judges a time.

use std::process::{Command, Output};

use serde_json::Value;

fn run(arguments: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_syncrep-latency")).args(arguments).output().unwrap()
}

#[test]
fn it_measures_each_kind_of_policy_committer_and_level() {
    let directory = tempfile::tempdir().unwrap();
    let [json, plot] = ["out.json", "out.svg"].map(|name| directory.path().join(name));
    let files = ["--json", json.to_str().unwrap(), "--plot", plot.to_str().unwrap()];
    for (policy, standbys, committers, level, round_trip) in [
        ("ANY 2 (*)", 3, "threads", "write", "0s"),
        ("FIRST 2 (standby1, *)", 3, "tasks", "flush", "250µs"),
        ("ALL (ANY 1 (a1, a2), ANY 1 (b1, A1))", 3, "tasks", "apply", "1ms"),
        ("\"pg-1\"", 1, "threads", "flush", "2 ms"),
    ] {
        let load = [&format!("--{committers}"), "3", "--duration", "100ms"];
        let cluster = ["--policy", policy, "--level", level, "--round-trip", round_trip];
        let output = run(&[&load[..], &cluster, &files].concat());
        let table = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && table.contains("p99.9"), "{output:?}");
        assert!(table.contains("of a bare unpark") && table.contains("in the releasing reply"));

        let figures: Value = serde_json::from_slice(&std::fs::read(&json).unwrap()).unwrap();
        assert!(
            figures["standbys"] == standbys
                && figures[committers] == 3
                && figures["level"] == level
        );
        let [ours, bare] = ["syncrep", "bare_unpark"].map(|it| &figures[it]["release_latency_ns"]);
        assert!(ours["count"] == bare["count"] && ours["count"].as_u64() > Some(10), "{figures}");
        let times = ["p50", "p99", "p99.9", "max"].map(|name| ours[name].as_u64().unwrap());
        assert!(times[0] > 0 && times.is_sorted());
        assert_eq!(
            std::fs::read_to_string(&plot).unwrap().matches("stroke-width=\"2\"").count(),
            4
        );
    }
}

#[test]
fn what_cannot_be_measured_is_refused_with_its_cause() {
    for (arguments, cause) in [
        (&["--policy", "ANY 3 (a, b)"][..], "its standbys connected, it needs 3 of (a, b), has 2"),
        (&["--policy", "ANY 2 (a, A)"], "can never be met"),
        (&["--policy", "ALL (a, FIRST 2 (b))"], "can never be met"),
        (&["--policy", "ANY 2147483647 (*)"], "can never be met"),
        (&["--policy", ""], "the policy is empty"),
        (&["--policy", "ANY 1 (pg-1)"], "double quotes"),
        (&["--threads", "2", "--tasks", "2"], "cannot be used with"),
        (&["--threads", "0"], "not in 1..=4096"),
        (&["--level", "off"], "use write, flush or apply"),
        (&["--round-trip", "200"], "time unit needed"),
        (&["--round-trip", "2s"], "the limit for --round-trip"),
        (&["--threads", "1", "--round-trip", "1ms", "--rate", "2000"], "at most 1000 commits"),
        (&["--duration", "0s"], "over two round trips"),
        (&["--plot", "latency.png"], "writes SVG"),
        (&["--json", "no/such/directory.json"], "cannot write"),
    ] {
        let output = run(arguments);
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(cause), "{arguments:?}: {said}");
    }
}
