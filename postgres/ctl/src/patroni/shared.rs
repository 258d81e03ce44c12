//! The configuration that Patroni keeps in its store for all the members.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use syncrep::Policy;
use syncrep_votes::is_left_to_module;

/// From `/config`.
#[derive(Deserialize)]
pub struct SharedConfig(Value);

impl SharedConfig {
    pub fn note(&self) -> &Value {
        &self.0["syncrep"]
    }

    /// What commits wait for, if it says.
    pub fn policy(&self) -> Result<Option<Policy>> {
        ensure!(
            matches!(&*text(&self.0["synchronous_mode"]), "null" | "false" | "off"),
            "synchronous_mode is on, so Patroni decides what commits wait for: turn it off, or remove this hook"
        );
        let parse = |name: &str| {
            let value = self.0["postgresql"]["parameters"][name].as_str().unwrap_or_default();
            value
                .parse::<Policy>()
                .with_context(|| format!("cannot read {name} in Patroni's configuration"))
        };
        let own_rule = parse("synchronous_standby_names")?;
        // The module ignores a policy that it cannot read, and the members show the one that it kept.
        let policy = parse("syncrep.policy").unwrap_or_default();
        Ok(Some(if is_left_to_module(&own_rule) { policy } else { own_rule })
            .filter(|it| !it.is_empty()))
    }

    /// How long a dead leader may go on holding the key.
    pub fn lease(&self) -> Duration {
        let seconds = |key, default| text(&self.0[key]).parse::<u32>().unwrap_or(default).into();
        Duration::from_secs(seconds("ttl", 30)) + Duration::from_secs(seconds("loop_wait", 10))
    }

    pub fn keeps_member_slots(&self) -> bool {
        let is_off = |value: &Value| *value == false || text(value).starts_with('0');
        !is_off(&self.0["member_slots_ttl"]) && !is_off(&self.0["postgresql"]["use_slots"])
    }

    /// The replication slots that the operator has named.
    pub fn permanent_slots(&self) -> BTreeSet<&str> {
        let kept = self.0["slots"].as_object().into_iter().flat_map(|it| it.keys());
        let ignored = self.0["ignore_slots"].as_array().into_iter().flatten();
        kept.map(String::as_str).chain(ignored.filter_map(|it| it["name"].as_str())).collect()
    }
}

/// Patroni takes a number or a boolean in quotes too.
fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}
