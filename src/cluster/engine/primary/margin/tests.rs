use super::*;
use crate::cluster::failover::{Entry, Ladder};

/// a is the primary. A standby in upper case may not lead.
fn losses(policies: &[&str], standbys: &[&str]) -> u64 {
    let mut policies = policies.iter().map(|text| text.parse().unwrap());
    let ladder = Ladder::new(policies.next().unwrap(), policies).unwrap();
    let mut record = ClusterRecord::new("test", ladder.preferred().clone()).unwrap();
    record.keep_only(Entry::new(ladder.preferred().clone(), "a")).unwrap();
    record.set_ladder(&ladder);
    let member = |name: &&str| {
        let may_lead = name.to_lowercase() == *name;
        (name.to_lowercase(), Readiness { may_lead, reaches_peers: true })
    };
    survivable_losses(&record, &Vec::from_iter(standbys.iter().map(member)))
}

#[test]
fn a_loss_is_survived_only_if_a_failover_and_commits_can_go_on() {
    for (policies, standbys, expected) in [
        (&["ANY 1 (a, b, c)"][..], &["b", "c"][..], 1),
        (&["ANY 1 (a, b, c)"], &["b"], 0),
        (&["ANY 1 (a, b, c)"], &["b", "x"], 0),
        (&["ANY 1 (a, b, c)"], &["B", "C"], 0),
        (&["ANY 2 (a, b, c)"], &["b", "c"], 0),
        (&["ANY 2 (a, b, c, d, e)"], &["b", "c", "d", "e"], 2),
        // Two lost nodes may alone have a commit.
        (&["ANY 1 (a, b, c, d, e)"], &["b", "c", "d", "e"], 1),
        (&["ANY 1 (a, b)"], &["b"], 0),
        (&["ANY 1 (a, b)", ""], &["b"], 1),
        (&["ALL (ANY 1 (a, b), ANY 1 (c, d))"], &["b", "c", "d"], 0),
        (&["ALL (ANY 1 (a, b), ANY 1 (c, d))", "ANY 1 (a, b, c, d)"], &["b", "c", "d"], 2),
    ] {
        assert_eq!(losses(policies, standbys), expected, "{policies:?} with {standbys:?}");
    }
}

#[test]
fn a_large_cluster_gets_a_lower_bound() {
    let names = Vec::from_iter((0..60).map(|number| format!("s{number}")));
    let policy = format!("ANY 30 (a, {})", names.join(", "));
    assert_eq!(losses(&[&policy], &Vec::from_iter(names.iter().map(String::as_str))), 1);
}
