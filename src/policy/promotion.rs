//! Which standby may take over from a lost primary.

use std::cmp::Reverse;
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
    /// No member is reachable: every position is `None`.
    NobodyReachable,
    /// `may_lead` is false for every reachable member.
    NobodyMayLead,
    /// Of the members that may lead, the one with the most WAL could lack a commit. Promoting it is
    /// safe once it has caught up with the members in `ahead`.
    #[non_exhaustive]
    Behind {
        /// That member.
        standby: String,
        /// The members that have more WAL than it, and may not lead.
        ahead: Vec<String>,
    },
}

/// Picks the standby that is certain to hold every flush-confirmed commit, and returns its index in
/// `members`.
///
/// `policies` must have the last [established] policy, and every policy set since. `members` must
/// have one entry for each standby's copy of the data: its name, and its flush position or `None`
/// if it is unreachable. A name that is in a policy but not in `members` is taken as unreachable.
///
/// The host must still:
///
/// - fence the old primary *before* reading the standbys' positions;
/// - give for each standby the end of the WAL on its disk. For a running PostgreSQL standby, that
///   is the greater of its received and replayed positions. A restarted standby reports nothing as
///   received until it has replayed its own files, and must count as unreachable until then;
/// - check that the standbys are all on the same timeline;
/// - give `None` for a standby that has lost data that it had acknowledged, for example by being rebuilt.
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
    choose_promotion_among(policies, members, |_| true)
}

/// Like [`choose_promotion`], but picks only a member for whose name `may_lead` is true.
///
/// The other members, such as archivers and standbys in a far region, must still be in `members`:
/// their positions show what may have been confirmed. The chosen member may be behind some of them,
/// if the members ahead are too few to have confirmed a commit. The host must then rewind the
/// members that are ahead.
///
/// ```
/// use syncrep::{Lsn, choose_promotion_among};
///
/// let members = [("a", Some(Lsn::new(90))), ("archive", Some(Lsn::new(100)))];
/// let choose = |policy| choose_promotion_among(&[policy], &members, |name| name != "archive");
/// assert_eq!(choose("ANY 2 (a, archive)".parse()?), Ok(0));
/// // Here the archive could have confirmed a commit at 100 by itself.
/// assert!(choose("ANY 1 (a, archive)".parse()?).is_err());
/// # Ok::<(), syncrep::ParsePolicyError>(())
/// ```
///
/// # Errors
///
/// If a confirmed commit could be missing from every reachable member that may lead.
pub fn choose_promotion_among(
    policies: &[Policy],
    members: &[(impl AsRef<str>, Option<Lsn>)],
    mut may_lead: impl FnMut(&str) -> bool,
) -> Result<usize, PromotionRefused> {
    if policies.is_empty() || policies.iter().any(Policy::is_empty) {
        return Err(PromotionRefused::Unreplicated);
    }
    let members: Vec<_> = members.iter().map(|(name, flushed)| (name.as_ref(), *flushed)).collect();
    for policy in policies {
        let standbys = may_be_beyond(Lsn::MAX, policy, &members);
        if policy.could_be_satisfied_by(&standbys) {
            return Err(PromotionRefused::Missing { policy: policy.clone(), standbys });
        }
    }

    let reachable =
        || (0..).zip(&members).filter_map(|(index, &(name, at))| Some((index, name, at?)));
    let leaders = reachable().filter(|(_, name, _)| may_lead(name));
    let Some((index, name, flushed)) = leaders.min_by_key(|&(_, _, at)| Reverse(at)) else {
        return Err(match reachable().next() {
            Some(_) => PromotionRefused::NobodyMayLead,
            None => PromotionRefused::NobodyReachable,
        });
    };
    // A commit that it lacks was confirmed only by standbys that are beyond it.
    let could_lack_a_commit =
        |policy: &Policy| policy.could_be_satisfied_by(&may_be_beyond(flushed, policy, &members));
    if policies.iter().any(could_lack_a_commit) {
        let ahead = reachable().filter(|&(_, _, at)| at > flushed).map(|(_, name, _)| name.into());
        return Err(PromotionRefused::Behind { standby: name.into(), ahead: ahead.collect() });
    }
    Ok(index)
}

/// The standbys that `policy` lists, and that are beyond `lsn` or whose position is not known.
fn may_be_beyond(lsn: Lsn, policy: &Policy, members: &[(&str, Option<Lsn>)]) -> Vec<String> {
    let tree = policy.tree();
    let mut known: BTreeSet<_> =
        members.iter().map(|(name, _)| name.to_ascii_lowercase()).collect();
    let unknown = tree.names().filter(|&n| n != WILDCARD && known.insert(n.to_ascii_lowercase()));
    let beyond =
        members.iter().filter(|(_, at)| at.is_none_or(|at| at > lsn)).map(|&(name, _)| name);
    beyond.chain(unknown).filter(|name| tree.name_id(name).is_some()).map(String::from).collect()
}

impl Policy {
    /// Whether these standbys alone could confirm a commit. Each entry counts as a separate copy of
    /// the data. An empty policy confirms nothing.
    ///
    /// ```
    /// let policy: syncrep::Policy = "ALL (ANY 1 (a1, a2), FIRST 1 (b1, b2))".parse()?;
    /// assert!(policy.could_be_satisfied_by(&["a1", "b2"]));
    /// assert!(!policy.could_be_satisfied_by(&["a1", "a2"]));
    /// # Ok::<(), syncrep::ParsePolicyError>(())
    /// ```
    pub fn could_be_satisfied_by(&self, standbys: &[impl AsRef<str>]) -> bool {
        // With the others absent, these are the best ranked. That is right, since under FIRST any
        // standby may have been synchronous.
        let alone = standbys.iter().enumerate().map(|(copy, name)| {
            (Standby::new(name.as_ref()).identity(copy.to_string()), Positions::all(Lsn::MAX))
        });
        self.decide(&alone.collect()).is_some()
    }

    /// The names that it lists, in ASCII lower case, or `None` if it has the wildcard.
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
            Self::NobodyMayLead => write!(f, "no standby that may lead can be reached"),
            Self::Behind { standby, ahead } => write!(
                f,
                "{standby:?} could lack commits, until it catches up with {ahead:?}, which may not lead"
            ),
        }
    }
}

impl Error for PromotionRefused {}
