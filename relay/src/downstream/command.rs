//! The replication commands of a physical walsender.

use syncrep::Lsn;

#[derive(Debug, PartialEq)]
pub enum Command {
    IdentifySystem,
    Show(String),
    TimelineHistory(u32),
    CreateSlot { name: String, temporary: bool },
    ReadSlot(String),
    DropSlot(String),
    Start { slot: Option<String>, from: Lsn, timeline: Option<u32> },
}

impl Command {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim().trim_end_matches(';').replace(['(', ')'], " ");
        // Unquoted words fold to lower case. No valid name has a space in it, quoted or not.
        let fold =
            |word: &str| if word.starts_with('"') { word.to_owned() } else { word.to_lowercase() };
        let words: Vec<String> = text.split_whitespace().map(fold).collect();
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let name = |word: &str| word.trim_matches('"').to_owned();

        Some(match words[..] {
            ["identify_system"] => Self::IdentifySystem,
            ["show", setting] => Self::Show(name(setting)),
            ["timeline_history", timeline] => Self::TimelineHistory(timeline.parse().ok()?),
            ["read_replication_slot", slot] => Self::ReadSlot(name(slot)),
            ["drop_replication_slot", slot] | ["drop_replication_slot", slot, "wait"] => {
                Self::DropSlot(name(slot))
            }
            ["create_replication_slot", slot, ref rest @ ..] => {
                let (temporary, rest) =
                    rest.strip_prefix(&["temporary"]).map_or((false, rest), |rest| (true, rest));
                // Every slot here reserves WAL, asked to or not.
                let (["physical"] | ["physical", "reserve_wal"] | ["physical", "reserve_wal", _]) =
                    rest
                else {
                    return None;
                };
                Self::CreateSlot { name: name(slot), temporary }
            }
            ["start_replication", ref rest @ ..] => {
                let (slot, rest) = match rest {
                    ["slot", slot, rest @ ..] => (Some(name(slot)), rest),
                    rest => (None, rest),
                };
                let (from, timeline) = match rest.strip_prefix(&["physical"]).unwrap_or(rest) {
                    [from] => (from, None),
                    [from, "timeline", timeline] => (from, Some(timeline.parse().ok()?)),
                    _ => return None,
                };
                Self::Start { slot, from: from.parse().ok()?, timeline }
            }
            _ => return None,
        })
    }
}
