//! Which standby may take over from a lost primary.

use std::collections::BTreeSet;
use std::error::Error;
use std::fmt;

use super::Policy;
use super::tree::WILDCARD;
use crate::level::Positions;
use crate::lsn::Lsn;
use crate::standby::Standby;
use crate::text::Inert;

/// No standby is certain to hold every commit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PromotionRefused {
    /// Standbys that cannot be reached could have confirmed a commit by themselves.
    #[non_exhaustive]
    Missing {
        /// The policy that they could have satisfied.
        policy: Policy,
        /// The unreachable standbys that it lists.
        standbys: Vec<String>,
    },
    /// A policy was empty, or none was given: commits may have reached no standby at all.
    Unreplicated,
    /// No member has a position.
    NobodyReachable,
}

/// Picks the standby that must hold every flush-confirmed commit, and returns its index in
/// `members`.
///
/// `policies` are all those in force since the last [established] one, that one included.
/// `members` are all the standbys, one entry for each copy, with its flush position or `None` if
/// it cannot be reached. A name that a policy lists and `members` does not is taken as unreachable.
///
/// The host must still:
///
/// - fence the old primary *before* it reads the positions;
/// - give for each standby the greater of what it has received and replayed;
/// - check that they are all on the same timeline;
/// - give `None` for a standby that has lost data since it acknowledged, as by being rebuilt.
///
/// ```
/// use syncrep::{Lsn, choose_promotion};
///
/// let policy = ["ANY 2 (a, b, c)".parse()?];
/// let (near, far) = (Some(Lsn::new(90)), Some(Lsn::new(100)));
/// assert_eq!(choose_promotion(&policy, &[("a", None), ("b", near), ("c", far)]), Ok(2));
/// assert!(choose_promotion(&policy, &[("a", None), ("b", None), ("c", far)]).is_err());
/// # Ok::<(), syncrep::ParsePolicyError>(())
/// ```
///
/// # Errors
///
/// If a commit could exist that no reachable standby holds.
///
/// [established]: crate::SyncRep::wait_established
pub fn choose_promotion(
    policies: &[Policy],
    members: &[(impl AsRef<str>, Option<Lsn>)],
) -> Result<usize, PromotionRefused> {
    if policies.is_empty() || policies.iter().any(Policy::is_empty) {
        return Err(PromotionRefused::Unreplicated);
    }
    let members = || members.iter().map(|(name, flushed)| (name.as_ref(), *flushed));
    for policy in policies {
        let tree = policy.tree();
        let mut known: BTreeSet<_> = members().map(|(name, _)| name.to_ascii_lowercase()).collect();
        let unknown =
            tree.names().filter(|&n| n != WILDCARD && known.insert(n.to_ascii_lowercase()));
        let unreachable = members().filter(|(_, flushed)| flushed.is_none()).map(|(name, _)| name);
        let listed = unreachable.chain(unknown).filter(|name| tree.listing(name).is_some());
        let standbys: Vec<String> = listed.map(String::from).collect();

        if policy.could_be_satisfied_by(&standbys) {
            return Err(PromotionRefused::Missing { policy: policy.clone(), standbys });
        }
    }
    // Every commit is on some reachable standby, and the furthest has all that the others have.
    let reachable = members().enumerate().filter_map(|(index, (_, at))| Some((index, at?)));
    let furthest = reachable.min_by_key(|&(_, flushed)| std::cmp::Reverse(flushed));
    furthest.map(|(index, _)| index).ok_or(PromotionRefused::NobodyReachable)
}

impl Policy {
    /// Whether these standbys, each a copy of its own, could confirm a commit that no other has.
    pub(crate) fn could_be_satisfied_by(&self, standbys: &[String]) -> bool {
        // Alone, they are also the best ranked: under FIRST, any may have been synchronous.
        let alone = standbys.iter().enumerate().map(|(copy, name)| {
            (Standby::new(name).identity(copy.to_string()), Positions::all(Lsn::MAX))
        });
        self.decide(&alone.collect()).is_some()
    }

    /// The names that it lists, in ASCII lower case, or `None` if it has the wildcard.
    #[cfg(feature = "failover")]
    pub(crate) fn closed_membership(&self) -> Option<BTreeSet<String>> {
        let names = self.tree().names();
        names.map(|name| (name != WILDCARD).then(|| name.to_ascii_lowercase())).collect()
    }
}

impl fmt::Display for PromotionRefused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing { policy, standbys } => write!(
                f,
                "{standbys:?} cannot be reached, and could have satisfied {} alone",
                Inert(&policy.to_string())
            ),
            Self::Unreplicated => write!(f, "commits may have been acknowledged with no standby"),
            Self::NobodyReachable => write!(f, "no standby can be reached"),
        }
    }
}

impl Error for PromotionRefused {}
