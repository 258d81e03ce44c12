//! Who may confirm a commit, as syncrep's three programs for PostgreSQL agree on it. It has no I/O and no
//! clock.

mod names;
mod policy;
mod record;
mod vote;

pub use self::names::NameList;
pub use self::policy::{PLACEHOLDER, has_wildcard, is_left_to_module, lists};
pub use self::record::PolicyRecord;
pub use self::vote::{Log, Verdict, Vote};
