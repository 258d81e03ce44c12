//! A policy, and the weaker ones that may stand in for it.

use std::collections::BTreeSet;

use super::codec::{self, Field};
use crate::limits;
use crate::policy::Policy;

/// The preferred policy, and then its fallbacks in order. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Ladder(Vec<Policy>);

impl Ladder {
    /// A policy with no fallbacks.
    pub(crate) fn of(policy: Policy) -> Self {
        Self(vec![policy])
    }

    /// An error says what is wrong with the fallbacks.
    pub(crate) fn new(
        preferred: Policy,
        fallbacks: impl IntoIterator<Item = Policy>,
    ) -> Result<Self, &'static str> {
        let fallbacks = fallbacks.into_iter().take(limits::FALLBACKS + 1);
        let rungs = Vec::from_iter([preferred].into_iter().chain(fallbacks));
        if rungs.len() > limits::FALLBACKS + 1 {
            Err("there can be at most 8")
        } else if rungs[1..].iter().any(|policy| policy.closed_membership().is_none()) {
            Err("each must name its nodes, and cannot have *")
        } else if rungs.iter().rev().skip(1).any(Policy::is_empty) {
            Err("an empty policy is always met, so none can follow it")
        } else {
            Ok(Self(rungs))
        }
    }

    pub(crate) fn preferred(&self) -> &Policy {
        &self.0[0]
    }

    pub(crate) fn fallbacks(&self) -> &[Policy] {
        &self.0[1..]
    }

    /// The preferred policy first.
    pub(crate) fn rungs(&self) -> &[Policy] {
        &self.0
    }

    /// The first policy that is empty, or that these standbys could satisfy.
    pub(crate) fn best_for(&self, standbys: &[String]) -> Option<&Policy> {
        self.0.iter().find(|policy| policy.could_commit_with(standbys))
    }

    /// In ASCII lower case.
    pub(crate) fn names(&self) -> BTreeSet<String> {
        self.0.iter().flat_map(Policy::names).map(str::to_ascii_lowercase).collect()
    }
}

impl Policy {
    /// Whether a primary with just these standbys can acknowledge commits.
    pub(crate) fn could_commit_with(&self, standbys: &[String]) -> bool {
        self.is_empty() || self.could_be_satisfied_by(standbys)
    }
}

impl Field for Ladder {
    fn put(&self, out: &mut Vec<u8>) {
        codec::put_list(&self.0, out);
    }

    fn take(input: &mut &[u8]) -> Option<Self> {
        let mut rungs = codec::take_list(input, limits::FALLBACKS + 1)?.into_iter();
        Self::new(rungs.next()?, rungs).ok()
    }
}
