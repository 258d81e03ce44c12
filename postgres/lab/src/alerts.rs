//! Runs the shipped alert rules, with `promtool`, on metrics that a test has scraped.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::{Lab, output};

/// They are taken to be a minute apart.
const SCRAPES: usize = 10;

impl Lab {
    /// Checks that these alerts fire at some time, and no others. `repository` has the rules and the script.
    pub fn check_alerts(
        &self,
        repository: &Path,
        expected: &[&str],
        mut scrape: impl FnMut() -> String,
    ) -> Result<()> {
        let mut series = BTreeMap::<String, Vec<String>>::new();
        for number in 0..SCRAPES {
            let text = scrape();
            for (name, value) in text
                .lines()
                .filter(|it| it.starts_with("syncrep"))
                .filter_map(|it| it.rsplit_once(' '))
            {
                series.entry(name.into()).or_insert(vec!["stale".into(); SCRAPES])[number] =
                    value.into();
            }
        }
        let input = series
            .iter()
            .map(|(name, values)| format!("{{series: {name:?}, values: {:?}}}", values.join(" ")));
        let fired =
            expected.iter().map(|name| format!("{{labels: '{{alertname=\"{name}\"}}', value: 1}}"));
        let (input, fired) = (Vec::from_iter(input).join(", "), Vec::from_iter(fired).join(", "));
        let (rules, end) = (repository.join("postgres/alerts.yml"), SCRAPES - 1);
        let query = "max by (alertname) (max_over_time(ALERTS{alertstate=\"firing\"}[1h]))";
        let test = format!(
            "{{rule_files: [{rules:?}], tests: [{{interval: 1m, input_series: [{input}],
              promql_expr_test: [{{expr: {query:?}, eval_time: {end}m, exp_samples: [{fired}]}}]}}]}}"
        );
        std::fs::write(self.path("alerts.yml"), test)?;
        output(
            Command::new(repository.join("scripts/promtool"))
                .args(["test", "rules"])
                .arg(self.path("alerts.yml")),
        )
        .map(drop)
    }
}
