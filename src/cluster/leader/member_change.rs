//! What adding, replacing or removing a node does to the policy.

use crate::cluster::error::Error;
use crate::cluster::failover::{Ladder, RecordError, check_name};
use crate::policy::{InvalidPolicy, Member, Policy};
use crate::text::excerpt;

#[derive(Debug)]
pub(crate) enum MemberChange {
    /// It joins each group that lists `beside`, or else the only group.
    Add {
        name: String,
        beside: Option<String>,
    },
    Replace {
        old: String,
        new: String,
    },
    Remove(String),
}

impl MemberChange {
    pub(crate) fn newcomer(&self) -> Option<&str> {
        match self {
            Self::Add { name, .. } | Self::Replace { new: name, .. } => Some(name),
            Self::Remove(_) => None,
        }
    }

    /// Adding and replacing are idempotent, so a host may retry after a failover.
    pub(crate) fn applied_to(&self, ladder: &Ladder, primary: &str) -> Result<Ladder, Error> {
        let preferred = self.applied_to_preferred(ladder.preferred(), primary)?;
        let changed = |fallback| self.applied_to_fallback(fallback, ladder.preferred());
        let fallbacks: Result<Vec<_>, _> = ladder.fallbacks().iter().map(changed).collect();
        Ok(Ladder::new(preferred, fallbacks?).map_err(RecordError::Fallbacks)?)
    }

    fn applied_to_fallback(
        &self,
        fallback: &Policy,
        preferred: &Policy,
    ) -> Result<Policy, InvalidPolicy> {
        match self {
            Self::Add { name, .. } if fallback.is_empty() || fallback.lists(name) => {
                Ok(fallback.clone())
            }
            Self::Add { name, beside: Some(beside) } => with_member(fallback, name, Some(beside)),
            // A fallback that leaves some nodes out may be meant for a zone, which the new node need not be
            // in.
            Self::Add { name, beside: None } if preferred.names().all(|it| fallback.lists(it)) => {
                with_member(fallback, name, None)
            }
            Self::Replace { old, new } if fallback.lists(old) => fallback.replace(old, new),
            Self::Remove(name) if fallback.lists(name) => fallback.remove(name),
            _ => Ok(fallback.clone()),
        }
    }

    fn applied_to_preferred(&self, policy: &Policy, primary: &str) -> Result<Policy, Error> {
        self.newcomer().map(check_name).transpose()?;
        let lists = |name: &str| policy.lists(name);
        let is_nested = policy.members().any(|member| matches!(member, Member::Group(_)));
        let changed = match self {
            _ if policy.is_empty() => {
                return Err(Error::Membership(
                    "the policy is empty, so set one that lists the nodes",
                ));
            }
            Self::Replace { old: name, .. } | Self::Remove(name)
                if name.eq_ignore_ascii_case(primary) =>
            {
                return Err(Error::Membership(
                    "that node is the primary, so first hand over to another",
                ));
            }
            Self::Add { name, .. } if lists(name) => policy.clone(),
            Self::Add { beside: None, .. } if is_nested => {
                return Err(Error::Membership(
                    "the policy has inner groups, so say which node it goes beside",
                ));
            }
            Self::Add { beside: Some(beside), .. } if !lists(beside) => {
                return Err(InvalidPolicy::NotListed(excerpt(beside)).into());
            }
            Self::Add { name, beside } => with_member(policy, name, beside.as_deref())?,
            Self::Replace { old, new } if lists(new) && !lists(old) => policy.clone(),
            Self::Replace { old, new } => policy.replace(old, new)?,
            Self::Remove(name) => policy.remove(name)?,
        };
        let standbys = changed.names().filter(|name| !name.eq_ignore_ascii_case(primary));
        if changed.could_be_satisfied_by(&Vec::from_iter(standbys.map(String::from))) {
            Ok(changed)
        } else {
            Err(Error::Membership("too few standbys would be left to meet the policy"))
        }
    }
}

fn with_member(group: &Policy, name: &str, beside: Option<&str>) -> Result<Policy, InvalidPolicy> {
    let (mut members, mut joins) = (Vec::new(), beside.is_none());
    for member in group.members() {
        joins |= matches!(&member, Member::Name(it) if beside.is_some_and(|beside| beside.eq_ignore_ascii_case(it)));
        members.push(match member {
            Member::Group(inner) => with_member(&inner, name, beside)?.into(),
            other => other,
        });
    }
    members.extend(joins.then(|| name.into()));
    Policy::new(group.method().ok_or(InvalidPolicy::EmptyGroup)?, members)
}
