//! Policies, and the pure functions of them. Nothing here knows a lock or a slot.

mod edit;
mod error;
mod explain;
mod lex;
mod lint;
mod parse;
mod print;
mod promotion;
mod role;
mod tally;
mod tree;
mod typos;
mod voters;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub use self::edit::{InvalidPolicy, Member, Method};
pub use self::error::ParsePolicyError;
pub use self::explain::{Explanation, Shortfall};
pub use self::lint::Lint;
pub use self::promotion::{PromotionRefused, choose_promotion, choose_promotion_among};
pub use self::role::{Role, SyncState};
pub(crate) use self::tally::{NeedsTally, Tally, decide_all_of, decide_flat};
pub(crate) use self::tree::{NameId, Tree};
pub(crate) use self::voters::{Voter, VoterSet, Voters};
use crate::level::Positions;
use crate::snapshot::Snapshots;

/// Which standbys must have a commit: a parsed `synchronous_standby_names`. Cheap to clone.
///
/// | Text | Confirms |
/// | --- | --- |
/// | `ANY 2 (a, b, c)` | what any two of them have |
/// | `FIRST 2 (a, b, c)`, or `2 (a, b, c)` | what the first two that are streaming both have |
/// | `a, b` | as `FIRST 1 (a, b)` |
/// | `ANY 1 (*)` | what any standby has |
/// | `ALL (ANY 1 (a1, a2), b)` | what each member has; members may be groups |
/// | the empty string | nothing: waits end as [not required](crate::Unconfirmed::NotRequired) |
///
/// `ALL` and inner groups are extensions of PostgreSQL's grammar, and a policy with either cannot
/// use `*`. An inner group casts one vote, at the positions that it confirms by itself. While it
/// has too few votes of its own, it counts as absent.
///
/// A policy prints as text that parses to an equal policy:
///
/// ```
/// let policy: syncrep::Policy = r#"any 1("pg-1","pg2")"#.parse()?;
/// assert_eq!(policy.to_string(), r#"ANY 1 ("pg-1", pg2)"#);
/// # Ok::<(), syncrep::ParsePolicyError>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Policy(Arc<Tree>);

impl Policy {
    /// The policy that requires no standby, and so confirms nothing.
    pub fn empty() -> Self {
        Self::default()
    }

    /// Whether this is the [empty](Self::empty) policy.
    pub fn is_empty(&self) -> bool {
        self.0.groups.is_empty()
    }

    /// Whether PostgreSQL would accept this policy's text as `synchronous_standby_names`.
    pub fn is_postgres_compatible(&self) -> bool {
        self.0.is_flat() && !self.0.names().any(|name| name.contains('\0'))
    }

    /// Formats `name` as one member of a policy's text, adding double quotes if needed.
    ///
    /// As in PostgreSQL, `*` is the wildcard even in quotes.
    ///
    /// ```
    /// assert_eq!(syncrep::Policy::quote("pg-1, x"), r#""pg-1, x""#);
    /// ```
    pub fn quote(name: &str) -> String {
        print::Name(name).to_string()
    }

    /// The positions that these snapshots confirm, or `None` if there are too few votes.
    ///
    /// A coordinator runs this same computation on every event.
    ///
    /// ```
    /// use syncrep::{Lsn, Policy, Positions, Snapshots, Standby};
    ///
    /// let at = |offset| Positions::all(Lsn::new(offset));
    /// let snapshots: Snapshots = [("a", 300), ("b", 100), ("c", 200)]
    ///     .into_iter()
    ///     .map(|(name, offset)| (Standby::new(name), at(offset)))
    ///     .collect();
    ///
    /// assert_eq!("ANY 2 (a, b, c)".parse::<Policy>()?.decide(&snapshots), Some(at(200)));
    /// assert_eq!("FIRST 2 (a, b, c)".parse::<Policy>()?.decide(&snapshots), Some(at(100)));
    /// assert_eq!("ALL (a, d)".parse::<Policy>()?.decide(&snapshots), None);
    /// # Ok::<(), syncrep::ParsePolicyError>(())
    /// ```
    pub fn decide(&self, snapshots: &Snapshots) -> Option<Positions> {
        Tally::of(&Voters::among(self, snapshots), snapshots).1
    }

    /// The priority and `sync_state` of each of `snapshots`, in their order.
    ///
    /// ```
    /// # use syncrep::{Lsn, Policy, Positions, Snapshots, Standby, SyncState};
    /// let standby = |name| (Standby::new(name), Positions::all(Lsn::new(100)));
    /// let snapshots = Snapshots::from_iter([standby("b"), standby("a")]);
    /// let roles = "FIRST 1 (a, b)".parse::<Policy>()?.roles(&snapshots);
    /// assert_eq!((roles[0].priority(), roles[0].sync_state()), (2, SyncState::Potential));
    /// # Ok::<(), syncrep::ParsePolicyError>(())
    /// ```
    pub fn roles(&self, snapshots: &Snapshots) -> Vec<Role> {
        role::roles(self, snapshots)
    }

    #[inline]
    pub(crate) fn tree(&self) -> &Tree {
        &self.0
    }
}

impl FromStr for Policy {
    type Err = ParsePolicyError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        parse::groups(text).map(|groups| Self(Arc::new(Tree::new(groups))))
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&print::policy(&self.0))
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy").field(&self.to_string()).finish()
    }
}
