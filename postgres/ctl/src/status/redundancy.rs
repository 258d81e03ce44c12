//! Whether standbys that are away have left commits depending on a single other one.
//!
//! A policy can depend on one standby by design: with two members in each zone, the primary's own zone has no
//! spare. That is no news, so it does not count.

use itertools::Itertools;

use crate::primary::Primary;

/// `own_name` is the primary's, which a policy may list but which never streams.
pub fn without_spare(primary: &Primary, own_name: Option<&str>) -> Vec<String> {
    let (policy, present) = (&primary.policy, primary.voting_names());
    let listed = policy.names().filter(|&name| name != "*").map(str::to_ascii_lowercase);
    let absent = listed.filter(|name| !present.contains(name)).collect_vec();
    let survives_loss_of = |lost: &String, added: &[&String]| {
        let left = present.iter().filter(|&name| name != lost).chain(added.iter().copied());
        policy.could_be_satisfied_by(&left.collect_vec())
    };
    if !policy.could_be_satisfied_by(&present.iter().collect_vec()) {
        return Vec::new();
    }
    let needed = present.iter().filter(|name| !survives_loss_of(name, &[])).collect_vec();
    // Under `*` nothing names the standbys that are away, but those that have streamed before.
    let past = primary.past_standbys.iter().filter(|name| !present.contains(*name));
    let given = |own: Option<&String>| {
        let away = absent
            .iter()
            .chain(past.clone())
            .unique()
            .filter(|&name| Some(name) != own)
            .collect_vec();
        needed
            .iter()
            .filter(|name| survives_loss_of(name, &away))
            .map(|&name| name.clone())
            .collect_vec()
    };
    match own_name {
        Some(name) => given(Some(&name.to_ascii_lowercase())),
        None => {
            let suspects = absent.iter().filter(|name| !primary.past_standbys.contains(*name));
            suspects
                .map(|name| given(Some(name)))
                .min_by_key(Vec::len)
                .unwrap_or_else(|| given(None))
        }
    }
}
