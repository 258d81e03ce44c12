//! A primary's coordinator, without the calls that only the engine may make.

use std::ops::RangeInclusive;
use std::time::Instant;

use crate::cluster::failover::{History, Term};
use crate::coordinator::{Feed, Status, SyncRep, Wait};
use crate::decide::{Established, Quorum};
use crate::level::Level;
use crate::lsn::Lsn;
use crate::policy::{Explanation, Policy};
use crate::snapshot::Snapshots;
use crate::wait::Confirmed;
use crate::walsnd::PolicyVersion;

/// The status, waits and feeds of a primary's [`SyncRep`]. Cheap to clone.
///
/// Nothing here can cast a vote, publish WAL, or set a policy that the cluster record lacks.
#[derive(Clone, Debug)]
pub struct Observer(pub(crate) SyncRep);

macro_rules! as_for_the_coordinator {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        impl Observer {$(
            #[doc = concat!("As [`SyncRep::", stringify!($name), "`].")]
            #[inline]
            pub fn $name(&self, $($argument: $type),*) -> $result {
                self.0.$name($($argument),*)
            }
        )*}
    };
}

as_for_the_coordinator! {
    fn wait(lsn: Lsn, level: Level) -> Wait;
    fn wait_established() -> Wait<Established>;
    fn subscribe(level: Level) -> Feed;
    fn subscribe_wal_end() -> Feed;
    fn subscribe_quorum() -> Feed<Quorum>;
    fn subscribe_quorum_of(policy: Policy) -> Feed<Quorum>;
    fn wal_end() -> Lsn;
    fn durable_end() -> Lsn;
    fn watermark(level: Level) -> Lsn;
    fn is_confirmed(lsn: Lsn, level: Level) -> bool;
    fn confirmed_under(confirmed: Confirmed) -> RangeInclusive<PolicyVersion>;
    fn policy() -> Policy;
    fn is_established() -> bool;
    fn is_closed() -> bool;
    fn term() -> Option<Term>;
    fn history() -> Option<&History>;
    fn explain(lsn: Lsn, level: Level) -> Explanation;
    fn snapshots() -> Snapshots;
    fn status() -> Status;
    fn status_at(now: Instant) -> Status;
}
