//! How often each kind of thing has happened.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    Failovers,
    FailoversThatFetched,
    FailoversRefused,
    FailoversThatFailedOtherwise,
    AutomaticFailovers,
    AutomaticFailoversTimed,
    FlapsThatDeposedNobody,
    HandOvers,
    TermsThatFellBack,
    ReadsOnPrimaries,
    ReadsOnStandbys,
    ReadsAskedOfDeposedPrimaries,
    Acknowledgements,
    AcknowledgementsByDeposedPrimaries,
    PolicyChanges,
    TailsTruncated,
    Crashes,
    CrashesThatLostBytes,
    Shutdowns,
    DisksLost,
    DiskCallsThatHung,
    SyncsThatFailed,
    PanicsOfTheLog,
    StoreCallsThatHung,
    DialsNeverAnswered,
    FuturesDropped,
    Executions,
    MembersChanged,
    Trims,
    TrimsCutShort,
    LogsRestarted,
    BasesLoaded,
    BitsFlipped,
    SectorsSpoilt,
    FilesLost,
    CallsThatFoundTheDiskFull,
    PatchesMade,
    RebuildsBegun,
    RebuildsEnded,
    ClustersThatRefusedToGoOn,
    ResumptionsTimed,
    DeposalsTimed,
    DeposalsTimedWithAHungDisk,
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    events: BTreeMap<Event, u64>,
    pub slowest_resumption: Duration,
    pub slowest_failover: Duration,
}

impl Counts {
    pub fn count(&mut self, event: Event) {
        *self.events.entry(event).or_default() += 1;
    }

    pub fn get(&self, event: Event) -> u64 {
        self.events.get(&event).copied().unwrap_or(0)
    }

    pub fn add(&mut self, other: &Self) {
        for (&event, count) in &other.events {
            *self.events.entry(event).or_default() += count;
        }
        self.slowest_resumption = self.slowest_resumption.max(other.slowest_resumption);
        self.slowest_failover = self.slowest_failover.max(other.slowest_failover);
    }

    /// A simulation in which nothing happens would lose nothing either.
    pub fn assert_everything_happened(&self) {
        assert_eq!(self.events.len(), Event::DeposalsTimedWithAHungDisk as usize + 1, "{self}");
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.events.iter().try_for_each(|(event, count)| writeln!(f, "{count:>12} {event:?}"))?;
        writeln!(
            f,
            "{:>9} ms for the slowest automatic failover",
            self.slowest_failover.as_millis()
        )?;
        writeln!(
            f,
            "{:>9} ms for the slowest of those resumptions",
            self.slowest_resumption.as_millis()
        )
    }
}
