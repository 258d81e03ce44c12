//! Policies as people write them: on a command line, or in a file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use syncrep::{Policy, limits};

/// Forgives what editors add, `#` comments, and lines pasted from `postgresql.conf`. It never reads
/// nothing as "no standby is needed".
pub fn parse(text: &str) -> Result<Policy> {
    let text = without_comments(text.trim_start_matches('\u{feff}'));
    let text = pasted_policy(&text)?.unwrap_or(text);
    ensure!(!text.trim_ascii().is_empty(), "the policy is empty, so it could confirm nothing");
    text.trim_ascii().parse().context("bad policy")
}

/// The same for a file.
pub fn read(path: &Path) -> Result<Policy> {
    read_text(path).and_then(|text| parse(&text)).with_context(|| format!("{path:?}"))
}

/// Reads the file of this name if there is one, and otherwise takes `argument` for a policy.
pub fn read_or_parse(argument: &str) -> Result<Policy> {
    let path = Path::new(argument);
    // Outside quotes, no policy has a slash.
    let is_path = argument.contains('/') && !argument.contains(['"', '#']);
    if is_path || path.is_file() {
        read(path)
    } else if argument.contains('.') && !argument.contains(['=', '"', ' ']) {
        parse(argument).context("no file has that name")
    } else {
        parse(argument)
    }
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

/// The policy in `text`, if all its lines are settings from the set-up of PostgreSQL or
/// `pg_syncrep`.
fn pasted_policy(text: &str) -> Result<Option<String>> {
    let (mut own_rule, mut module_policy) = (None, None);
    for line in text.lines().map(str::trim_ascii).filter(|line| !line.is_empty()) {
        let Some((name, value)) = setting(line) else { return Ok(None) };
        match name.to_ascii_lowercase().as_str() {
            "synchronous_standby_names" => own_rule = Some(value),
            "syncrep.policy" => module_policy = Some(value),
            "shared_preload_libraries" => {}
            _ => return Ok(None),
        }
    }
    match own_rule {
        Some(rule) if !rule.eq_ignore_ascii_case("pg_syncrep") => Ok(Some(rule)),
        Some(_) if module_policy.is_none() => {
            bail!("pg_syncrep is only the extension's placeholder: give syncrep.policy instead")
        }
        _ => Ok(module_policy),
    }
}

/// Splits a line of `postgresql.conf`, where `=` is optional, and so are quotes round one word.
fn setting(line: &str) -> Option<(&str, String)> {
    let (name, rest) = line.split_at(line.find(['=', ' ', '\t'])?);
    let value = rest.trim_ascii().strip_prefix('=').unwrap_or(rest).trim_ascii();
    if value.chars().all(|c| c.is_alphanumeric() || c == '_') {
        return Some((name, value.into()));
    }
    let value = value.strip_prefix('\'')?.strip_suffix('\'')?;
    // PostgreSQL gives a backslash a meaning of its own there, so such a line is left to be
    // refused.
    (!value.contains('\\')).then(|| (name, value.replace("''", "'")))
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
            "SYNCREP.policy='ANY 1 (a, \"b #''1\")'#tight",
            "synchronous_standby_names 'ANY 1 (a, \"b #''1\")'",
            "shared_preload_libraries = 'pg_syncrep'\nsynchronous_standby_names = 'pg_syncrep'\n\
             syncrep.policy = 'ANY 1 (a, \"b #''1\")'\n",
        ] {
            assert_eq!(parse(text).unwrap(), clean, "{text}");
        }
        assert_eq!(parse("synchronous_standby_names = a").unwrap(), "a".parse().unwrap());
        for (text, cause) in [
            ("# ANY 1 (a, b)\n", "is empty"),
            ("synchronous_standby_names = ''", "is empty"),
            ("a#1", "double quotes"),
            ("port = '1'", "name of the setting"),
        ] {
            assert!(format!("{:#}", parse(text).unwrap_err()).contains(cause), "{text}");
        }
    }
}
