//! Finds the names in one list that are a typo away from a name in another, in linear time.
//!
//! Two names are one edit apart exactly if cutting a little out of each leaves the same text before
//! the cut, and the same after it:
//!
//! | Edit | Names | Cut from each |
//! | --- | --- | --- |
//! | A character is changed | `node1`, `nodel` | `1` and `l` |
//! | One is added or dropped | `node1`, `node-1` | Nothing, and `-` |
//! | Two neighbours are swapped | `node1`, `ndoe1` | `od` and `do`, which are the same pair |
//!
//! So the cuts of one list go in a table, and those of the other are looked up.

use std::collections::{BTreeMap, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

/// The text on either side is stored as a hash, so that the cuts of an n-character name take O(n)
/// time, not O(n²).
#[derive(PartialEq, Eq, Hash)]
struct Cut {
    before: u64,
    after: u64,
    /// In ascending order, if two characters were cut.
    pair: Option<(char, char)>,
}

/// For each of `wanted`, the first of `others` that is one edit away. No name may be in both.
pub(super) fn one_edit_apart<'a>(
    wanted: impl Iterator<Item = &'a String>,
    others: impl Iterator<Item = &'a String>,
) -> BTreeMap<&'a String, &'a String> {
    let mut by_cut = HashMap::<_, Vec<_>>::new();
    for name in wanted {
        cuts(name).for_each(|cut| by_cut.entry(cut).or_default().push(name));
    }
    let mut found = BTreeMap::new();
    for other in others {
        if by_cut.is_empty() {
            break;
        }
        for name in cuts(other).filter_map(|cut| by_cut.remove(&cut)).flatten() {
            found.entry(name).or_insert(other);
        }
    }
    found
}

/// Every way to cut no character, one, or two neighbours out of `name`.
fn cuts(name: &str) -> impl Iterator<Item = Cut> {
    let chars: Vec<_> = name.chars().collect();
    let (prefixes, suffixes) = (running_hashes(chars.iter()), running_hashes(chars.iter().rev()));
    let length = chars.len();
    let spans =
        (0..=length).flat_map(move |start| (start..=length).take(3).map(move |end| start..end));
    spans.map(move |span| Cut {
        before: prefixes[span.start],
        after: suffixes[length - span.end],
        pair: match chars[span] {
            [first, second] => Some((first.min(second), first.max(second))),
            _ => None,
        },
    })
}

/// The hash of none of `chars`, of the first, of the first two, and so on.
fn running_hashes<'a>(chars: impl Iterator<Item = &'a char>) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    let mut hashes = vec![hasher.finish()];
    for c in chars {
        c.hash(&mut hasher);
        hashes.push(hasher.finish());
    }
    hashes
}
