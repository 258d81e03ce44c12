//! The replication commands of a physical walsender, and one of our own.

use syncrep::Lsn;

use super::response::Refusal;

/// PostgreSQL cuts longer names down to this.
const NAME_BYTES: usize = 63;

#[derive(Debug, PartialEq)]
pub enum Command {
    IdentifySystem,
    Show(String),
    TimelineHistory(u32),
    CreateSlot { name: String, temporary: bool },
    ReadSlot(String),
    DropSlot { name: String, waits: bool },
    Start { slot: Option<String>, from: Lsn, timeline: Option<u32> },
    ReadmitStandby(String),
}

impl Command {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let syntax_error = || Refusal::new("42601", "syntax error");
        let words = split(text.trim().trim_end_matches(';'));
        let words = words.ok_or_else(|| Refusal::new("42601", "unterminated quoted string"))?;
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let timeline = |word: &str| match word.parse() {
            Ok(0) => Err(Refusal::new("42601", "invalid timeline 0")),
            number => number.map_err(|_| syntax_error()),
        };

        Ok(match words[..] {
            ["identify_system"] => Self::IdentifySystem,
            ["show", setting] => Self::Show(unquote(setting)),
            ["timeline_history", number] => Self::TimelineHistory(timeline(number)?),
            ["read_replication_slot", slot] => Self::ReadSlot(slot_name(slot)),
            ["drop_replication_slot", slot] => {
                Self::DropSlot { name: slot_name(slot), waits: false }
            }
            ["drop_replication_slot", slot, "wait"] => {
                Self::DropSlot { name: slot_name(slot), waits: true }
            }
            ["readmit_standby", name] => Self::ReadmitStandby(unquote(name)),
            ["base_backup" | "upload_manifest" | "alter_replication_slot", ..]
            | ["create_replication_slot", _, "logical", ..]
            | ["create_replication_slot", _, "temporary", "logical", ..]
            | ["start_replication", "slot", _, "logical", ..] => {
                let message = "a WAL relay serves no base backups and no logical replication";
                return Err(
                    Refusal::new("0A000", message).detail("Connect to the primary for those.")
                );
            }
            ["create_replication_slot", slot, ref rest @ ..] => {
                let (temporary, rest) =
                    rest.strip_prefix(&["temporary"]).map_or((false, rest), |rest| (true, rest));
                // Every slot here reserves WAL, asked to or not.
                let (["physical"] | ["physical", "reserve_wal"] | ["physical", "reserve_wal", _]) =
                    rest
                else {
                    return Err(syntax_error());
                };
                Self::CreateSlot { name: slot_name(slot), temporary }
            }
            ["start_replication", ref rest @ ..] => {
                let (slot, rest) = match rest {
                    ["slot", slot, rest @ ..] => (Some(slot_name(slot)), rest),
                    rest => (None, rest),
                };
                let (from, timeline) = match rest.strip_prefix(&["physical"]).unwrap_or(rest) {
                    [from] => (from, None),
                    [from, "timeline", number] => (from, Some(timeline(number)?)),
                    _ => return Err(syntax_error()),
                };
                Self::Start { slot, from: from.parse().map_err(|_| syntax_error())?, timeline }
            }
            [
                "identify_system"
                | "show"
                | "timeline_history"
                | "read_replication_slot"
                | "drop_replication_slot"
                | "create_replication_slot"
                | "readmit_standby",
                ..,
            ] => return Err(syntax_error()),
            _ => {
                let message = "cannot execute SQL commands in WAL sender for physical replication";
                return Err(Refusal::new("0A000", message)
                    .detail("A WAL relay does not know this command."));
            }
        })
    }
}

/// Folds unquoted words to lower case, and leaves quoted ones in their quotes. `None` if a quote is
/// never closed.
fn split(text: &str) -> Option<Vec<String>> {
    let (mut words, mut is_quoted) = (vec![String::new()], false);
    for c in text.chars() {
        is_quoted ^= c == '"';
        match c {
            _ if is_quoted => words.last_mut()?.push(c),
            _ if c.is_whitespace() || c == '(' || c == ')' => words.push(String::new()),
            _ => words.last_mut()?.push(c.to_ascii_lowercase()),
        }
    }
    words.retain(|word| !word.is_empty());
    (!is_quoted).then_some(words)
}

fn unquote(word: &str) -> String {
    let inside = word.strip_prefix('"').and_then(|word| word.strip_suffix('"'));
    inside.map_or_else(|| word.to_owned(), |inside| inside.replace("\"\"", "\""))
}

fn slot_name(word: &str) -> String {
    unquote(word).chars().take(NAME_BYTES).collect()
}
