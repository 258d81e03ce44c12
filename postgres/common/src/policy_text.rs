//! Policies as people write them: on a command line, or in a file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use syncrep::{Lint, Policy, SynchronousCommit, limits};
use syncrep_votes::{NameList, is_left_to_module, lists};

/// Forgives what editors add, `#` comments, and lines pasted from `postgresql.conf`, SQL or Patroni's
/// configuration. It never reads nothing as "no standby is needed".
pub fn parse(text: &str) -> Result<Policy> {
    let text = without_comments(text.trim_start_matches('\u{feff}'));
    let text = pasted_policy(&text)?.unwrap_or(text);
    ensure!(!text.trim_ascii().is_empty(), "the policy is empty, so it could confirm nothing");
    let unquoted = single_quoted(text.trim_ascii()).filter(|it| !it.trim_ascii().is_empty());
    let text = unquoted.as_deref().unwrap_or(text.trim_ascii());
    let is_path = text.contains(['/', '.']) && !text.contains(['"', '(', '=']);
    let policy: Policy = text.parse().context(if is_path {
        "bad policy; for a file, use --policy-file"
    } else {
        "bad policy"
    })?;
    if let [quoted @ Lint::QuotedList(_)] = &policy.lint()[..]
        && policy.members().len() == 1
    {
        bail!("bad policy: {quoted}");
    }
    Ok(policy)
}

/// The same for a file.
pub fn read(path: &Path) -> Result<Policy> {
    read_text(path).and_then(|text| parse(&text)).with_context(|| format!("{path:?}"))
}

/// A small file that a person wrote.
pub fn read_text(path: &Path) -> Result<String> {
    // Room for a byte order mark and a line end.
    let (limit, mut bytes) = (limits::POLICY_BYTES + 5, Vec::new());
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= limit, "it is longer than the limit of {} bytes", limits::POLICY_BYTES);
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    text.context("it is not UTF-8 text: save it as UTF-8")
}

/// A comment starts a line, or follows a space or a quote. So `a#1` is an error rather than `a`.
fn without_comments(text: &str) -> String {
    let (mut is_quoted, mut is_comment, mut previous) = (false, false, ' ');
    let is_kept = |&c: &char| {
        match c {
            '\n' | '\r' => is_comment = false,
            _ if is_comment => {}
            '"' => is_quoted = !is_quoted,
            '#' if !is_quoted => is_comment = previous.is_ascii_whitespace() || previous == '\'',
            _ => {}
        }
        previous = c;
        !is_comment
    };
    text.chars().filter(is_kept).collect()
}

/// The policy in `text`, if all its lines are settings of `postgresql.conf`, and one of them has a policy. The
/// others are ignored, unless they change what that policy means.
fn pasted_policy(text: &str) -> Result<Option<String>> {
    let lines = text.lines().map(str::trim_ascii).filter(|line| !line.is_empty());
    let is_double_quoted = |line: &str| {
        line.split_once(['=', ':'])
            .is_some_and(|(name, value)| !name.contains('"') && value.trim_ascii().starts_with('"'))
    };
    ensure!(!lines.clone().any(is_double_quoted), "the value of a setting takes single quotes");
    let Some(settings) = lines.map(setting).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let value = |name: &str| {
        settings.iter().rfind(|it| it.0.eq_ignore_ascii_case(name)).map(|it| it.1.as_str())
    };
    let own_rule = value("synchronous_standby_names");
    let is_left_to_module = |rule: &&str| rule.parse().is_ok_and(|it| is_left_to_module(&it));
    let policy = match (own_rule.filter(|rule| !is_left_to_module(rule)), value("syncrep.policy")) {
        (Some(rule), Some(policy)) if !policy.is_empty() => {
            bail!(
                "synchronous_standby_names is {rule:?}, which bypasses syncrep.policy: give one of them"
            )
        }
        (Some(policy), _) | (None, Some(policy)) => policy,
        (None, None) if own_rule.is_some_and(|rule| !rule.trim().is_empty()) => {
            bail!("pg_syncrep is only the extension's placeholder: give syncrep.policy instead")
        }
        (None, None) => return Ok(own_rule.map(String::from)),
    };
    if let Some(level) = value("synchronous_commit") {
        let waits = level.parse().is_ok_and(|it: SynchronousCommit| it.level().is_some());
        ensure!(
            waits,
            "synchronous_commit is {level:?}, so commits would not wait for this policy"
        );
    }
    let non_voting = NameList::from_setting(value("syncrep.non_voting").unwrap_or_default());
    let non_voting = non_voting.map_err(|why| anyhow!("bad syncrep.non_voting: {why}"))?;
    let parsed: Policy = policy.parse().unwrap_or_default();
    let has_vote = |name: &&str| lists(&parsed, name);
    if let Some(name) = non_voting.iter().find(has_vote) {
        bail!(
            "syncrep.non_voting takes the vote of {name:?}, which a policy cannot do: leave that line out"
        );
    }
    Ok(Some(policy.into()))
}

/// Splits a line of `postgresql.conf`, where `=` is optional, and so are quotes round one word. Or else an
/// `ALTER SYSTEM`, or a line of YAML.
fn setting(line: &str) -> Option<(&str, String)> {
    fn after<'a>(words: &str, text: &'a str) -> Option<&'a str> {
        let (start, rest) = text.split_at_checked(words.len())?;
        start.eq_ignore_ascii_case(words).then(|| rest.trim_ascii())
    }
    let line = after("ALTER SYSTEM SET ", line).map_or(line, |it| it.trim_end_matches(';'));
    let (name, rest) = line.split_at(line.find(['=', ':', ' ', '\t'])?);
    name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c)).then_some(())?;
    let rest = rest.trim_ascii();
    let value = ["=", ": ", "TO "].into_iter().find_map(|it| after(it, rest)).unwrap_or(rest);
    let is_plain_yaml = rest.starts_with(": ") && !value.starts_with(['\'', '"']);
    if is_plain_yaml || value.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) {
        return Some((name, value.into()));
    }
    Some((name, single_quoted(value)?))
}

fn single_quoted(value: &str) -> Option<String> {
    let value = value.strip_prefix('\'')?.strip_suffix('\'')?;
    // PostgreSQL gives a backslash a meaning of its own there, so such a line is left to be
    // refused.
    (!value.contains('\\')).then(|| value.replace("''", "'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_save_a_policy_reads_alike() {
        let clean: Policy = r#"ANY 1 (a, "b #'1")"#.parse().unwrap();
        for text in [
            "\u{feff}ANY 1 (a, \"b #'1\")\r\n",
            "# the \"zones\n\nANY 1 (a, # first\r\n\t\"b #'1\") # second\r# third",
            "synchronous_standby_names = 'ANY 1 (a, \"b #''1\")'\t# standby servers\n",
            "alter system set syncrep.policy TO 'ANY 1 (a, \"b #''1\")';",
            "ALTER SYSTEM SET synchronous_standby_names = 'ANY 1 (a, \"b #''1\")'",
            "    synchronous_standby_names: 'ANY 1 (a, \"b #''1\")'",
            "synchronous_commit: on\nsyncrep.policy: ANY 1 (a, \"b #'1\")",
            "'ANY 1 (a, \"b #''1\")'",
            "SYNCREP.policy='ANY 1 (a, \"b #''1\")'#tight",
            "synchronous_standby_names 'ANY 1 (a, \"b #''1\")'",
            "shared_preload_libraries = 'pg_syncrep'\nsynchronous_standby_names = 'pg_syncrep'\n\
             syncrep.policy = 'ANY 1 (a, \"b #''1\")'\n",
            "synchronous_standby_names = '\"pg_syncrep\"'\nsyncrep.non_voting = 'archiver'\n\
             synchronous_commit = on\nport = 1\nsyncrep.policy = 'ANY 1 (a, \"b #''1\")'\n",
            "synchronous_standby_names = ''\nsyncrep.policy = 'ANY 1 (a, \"b #''1\")'",
        ] {
            assert_eq!(parse(text).unwrap(), clean, "{text}");
        }
        assert_eq!(parse("synchronous_standby_names = a").unwrap(), "a".parse().unwrap());
        for (text, cause) in [
            ("# ANY 1 (a, b)\n", "is empty"),
            ("synchronous_standby_names = ''", "is empty"),
            ("\"ANY 1 (a, b)\"", "is one name"),
            ("syncrep.policy = \"ANY 1 (a, b)\"", "single quotes"),
            ("syncrep.policy = 'a, b'\nsyncrep.non_voting = B", "takes the vote of \"B\""),
            ("syncrep.policy = a\nsynchronous_commit = local", "would not wait"),
            ("syncrep.policy = a\nsynchronous_standby_names = b", "bypasses"),
            ("syncrep.policy: \"ANY 1 (a, b)\"", "single quotes"),
            ("zones.conf", "--policy-file"),
            ("a#1", "double quotes"),
            ("port = '1'", "name of the setting"),
        ] {
            assert!(format!("{:#}", parse(text).unwrap_err()).contains(cause), "{text}");
        }
    }
}
