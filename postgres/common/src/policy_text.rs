//! Policies as people write them: on a command line, or in a file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use syncrep::{Policy, limits};

/// The settings whose line may be pasted from `postgresql.conf`.
const SETTINGS: [&str; 2] = ["synchronous_standby_names", "syncrep.policy"];

/// Forgives what editors add, `#` comments, and a line pasted from `postgresql.conf`. It never
/// reads nothing as "no standby is needed".
pub fn parse(text: &str) -> Result<Policy> {
    let text = without_comments(text.trim_start_matches('\u{feff}'));
    let text = value_of_setting(text.trim_ascii()).unwrap_or(text);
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
    if is_path || path.is_file() { read(path) } else { parse(argument) }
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

/// A comment starts a line or follows a space, so that `a#1` is an error rather than `a`.
fn without_comments(text: &str) -> String {
    let (mut is_quoted, mut is_comment, mut previous) = (false, false, ' ');
    let is_kept = |&c: &char| {
        match c {
            '\n' | '\r' => is_comment = false,
            _ if is_comment => {}
            '"' => is_quoted = !is_quoted,
            '#' if !is_quoted => is_comment = previous.is_ascii_whitespace(),
            _ => {}
        }
        previous = c;
        !is_comment
    };
    text.chars().filter(is_kept).collect()
}

/// What is inside the quotes of `synchronous_standby_names = '…'`.
fn value_of_setting(line: &str) -> Option<String> {
    let (name, value) = line.split_once('=')?;
    SETTINGS.iter().find(|setting| setting.eq_ignore_ascii_case(name.trim_ascii()))?;
    let value = value.trim_ascii().strip_prefix('\'')?.strip_suffix('\'')?;
    // PostgreSQL gives a backslash a meaning of its own there, so such a line is left to be refused.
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
            "SYNCREP.policy='ANY 1 (a, \"b #''1\")'",
        ] {
            assert_eq!(parse(text).unwrap(), clean, "{text}");
        }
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
