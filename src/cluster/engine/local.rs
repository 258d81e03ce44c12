//! What a node has and knows, in whichever role, and the rules that hold in all of them.

use std::sync::Arc;
use std::time::Instant;

use super::barriers::Barriers;
use super::contact::Contact;
use super::disk::Disk;
use super::machine::{Machine, Unopened};
use super::mender::Mender;
use super::outside::Outside;
use crate::cluster::damage::Damage;
use crate::cluster::error::Error;
use crate::cluster::failover::{
    ClusterRecord, History, Identity, NodeState, RecordError, Report, Runs, Stamp, Term,
};
use crate::cluster::protocol::{Cause, Hello, Message, Refused};
use crate::lsn::Lsn;
use crate::text::excerpt;

/// With no word from the store, a term is believed if it is at most this far beyond the known one. A false
/// term then costs a failover or two, but cannot exhaust the term numbers.
const PLAUSIBLE_TERMS: u64 = 1 << 16;

#[derive(Debug)]
pub(super) struct Local {
    pub(super) disk: Disk,
    /// How far the host has been told that the log is confirmed.
    pub(super) confirmed: Lsn,
    /// By the host, or by its state machine once that has loaded its base.
    pub(super) applied: Lsn,
    pub(super) machine: Option<Machine>,
    pub(super) mender: Option<Mender>,
    /// How often, since it opened, it has found damage that takes a peer to repair.
    pub(super) damages: u64,
    /// Of any kind.
    pub(super) last_damage: Option<Damage>,
    pub(super) record: Option<KnownRecord>,
    /// The highest term of any record of this cluster that has been read, even one that went back.
    pub(super) record_term: Term,
    /// A later term that some peer speaks of, until the record has been asked about it.
    pub(super) rumour: Option<Term>,
    /// The latest plausible term that a peer has promised. Our next term must be higher, even if the claim
    /// is false.
    pub(super) claimed_term: Term,
    pub(super) fenced_by: Option<FencedBy>,
    pub(super) contact: Contact,
    /// Whether the last call for the record that has ended found it.
    pub(super) is_store_reachable: bool,
    /// Why some node that the primary hears cannot be dialled from here.
    pub(super) unreachable: Option<String>,
    pub(super) barriers: Barriers,
    pub(super) invitation: Option<Invitation>,
}

/// The latest cluster record that this process has read or written.
#[derive(Debug)]
pub(super) struct KnownRecord {
    pub(super) record: Arc<ClusterRecord>,
    /// What the store has, as far as we know.
    pub(super) bytes: Vec<u8>,
    /// If true, the store has been rolled back: `bytes` is an ancestor of `record`.
    pub(super) has_gone_back: bool,
}

/// A primary has asked this node to take over from it.
#[derive(Debug)]
pub(super) enum Invitation {
    /// By the primary of this term.
    Received(Term),
    /// The primary has yet to be told why.
    Declined(String),
}

/// The candidate that fenced this node last. It leads that term, if anybody does.
#[derive(Debug)]
pub(super) struct FencedBy {
    pub(super) term: Term,
    pub(super) candidate: String,
    pub(super) has_been_dialled: bool,
}

impl Local {
    pub(super) fn new(mut disk: Disk, machine: Option<Unopened>) -> Self {
        let (machine, applied) = machine.map(|it| Machine::open(it, &mut disk)).unzip();
        Self {
            record_term: disk.state().seen.term,
            disk,
            confirmed: Lsn::ZERO,
            applied: applied.unwrap_or(Lsn::ZERO),
            machine,
            mender: None,
            damages: 0,
            last_damage: None,
            record: None,
            rumour: None,
            claimed_term: Term::FIRST,
            fenced_by: None,
            contact: Contact::default(),
            is_store_reachable: true,
            unreachable: None,
            barriers: Barriers::default(),
            invitation: None,
        }
    }

    pub(super) fn state(&self) -> &NodeState {
        self.disk.state()
    }

    pub(super) fn promised(&self) -> Term {
        self.state().promised
    }

    pub(super) fn is_named(&self, name: &str) -> bool {
        self.state().name.eq_ignore_ascii_case(name)
    }

    /// As far as we know the roster.
    pub(super) fn has_other_disk(&self, name: &str, runs: &Runs) -> bool {
        self.record.as_ref().is_some_and(|known| known.record.has_other_disk(name, runs))
    }

    /// What is applied, or is being. No other history may be taken below this, except with a base.
    pub(super) fn applying(&self) -> Lsn {
        self.machine.as_ref().and_then(|machine| machine.applier.applying()).unwrap_or(self.applied)
    }

    pub(super) fn applying_since(&self) -> Option<Instant> {
        self.machine.as_ref()?.applier.applying_since()
    }

    pub(super) fn is_disk_stalled(&self, outside: &Outside) -> bool {
        is_overdue(outside, self.disk.busy_since())
    }

    /// For a failover that no operator has asked of this node.
    pub(super) fn check_may_lead(&self, outside: &Outside) -> Result<(), Error> {
        outside.config.check_priority()?;
        if self.is_disk_stalled(outside) {
            Err(Error::DiskStalled)
        } else if is_overdue(outside, self.applying_since()) {
            Err(Error::MachineStalled)
        } else {
            Ok(())
        }
    }

    /// How far a read may rely on this node.
    pub(super) fn readable(&self) -> Option<Lsn> {
        match &self.machine {
            Some(machine) => machine.is_ready(&self.disk).then_some(self.applied),
            None => Some(self.confirmed),
        }
    }

    pub(super) fn hello(&self) -> Box<Hello> {
        let applied = self.machine.as_ref().map(|it| it.claim(self.state(), self.applying()));
        Hello::of(self.state(), self.disk.durable(), applied)
    }

    pub(super) fn report(&self) -> Report {
        Report::of(self.state(), self.disk.durable())
    }

    /// Promises `term`, if it is later than any so far (rule 1). Whatever acts for an earlier term
    /// ends when it next [checks](Self::check_promise), before it does anything else.
    pub(super) fn promise(&mut self, outside: &mut Outside, term: Term) {
        if term > self.promised() {
            self.disk.urgently().promised = term;
            self.disk.discard_unsynced();
            outside.must_repeat = true;
        }
    }

    pub(super) fn check_promise(&self, term: Term) -> Result<(), Error> {
        if term < self.promised() { Err(Error::Promised(self.promised())) } else { Ok(()) }
    }

    /// The latest term that this node has reason to believe in.
    pub(super) fn known_term(&self) -> Term {
        self.promised().max(self.record_term)
    }

    pub(super) fn is_plausible(&self, term: Term) -> bool {
        term.get() <= self.known_term().get().saturating_add(PLAUSIBLE_TERMS)
    }

    pub(super) fn note_claim(&mut self, term: Term) {
        if self.is_plausible(term) {
            self.claimed_term = self.claimed_term.max(term);
        }
    }

    /// Arranges to promise `term`, unless the record turns out never to have reached it.
    pub(super) fn hear_of(&mut self, outside: &mut Outside, term: Term) {
        if term > self.promised() && self.rumour < Some(term) {
            self.rumour = Some(term);
            outside.must_repeat = true;
        }
    }

    pub(super) fn note_confirmed(&mut self, lsn: Lsn) {
        debug_assert!(lsn <= self.disk.durable());
        self.confirmed = self.confirmed.max(lsn);
        let state = self.disk.in_time();
        state.confirmed = state.confirmed.max(lsn);
    }

    /// Cuts the log back to `start`, and takes `history`, which is known to be `confirmed` so far.
    pub(super) fn accept_history(
        &mut self,
        start: Lsn,
        history: History,
        confirmed: Lsn,
        is_own: bool,
    ) {
        self.accept_marks(start, confirmed);
        self.disk.take_history(start, history, is_own);
    }

    /// For a log that is about to end at `end`, with a history that is `confirmed` so far.
    pub(super) fn accept_marks(&mut self, end: Lsn, confirmed: Lsn) {
        // Only after an operator has accepted a loss can these be lower than they were.
        self.confirmed = self.confirmed.min(end);
        let state = self.state();
        if (confirmed, state.seen.losses) != (state.confirmed, state.losses) {
            let state = self.disk.urgently();
            (state.confirmed, state.losses) = (confirmed, state.seen.losses);
        }
    }

    /// Fails if the count of damages has risen above `so_many`.
    pub(super) fn check_undamaged(&self, so_many: u64) -> Result<(), Error> {
        let damage = self.last_damage.as_ref().filter(|_| self.damages > so_many);
        damage.map_or(Ok(()), |damage| Err(Error::Damaged(damage.clone())))
    }

    /// Refuses a peer of another cluster, or one whose record cannot be squared with ours.
    pub(super) fn check_peer(
        &self,
        cluster: &str,
        identity: Option<Identity>,
        seen: &Stamp,
    ) -> Result<(), Error> {
        let (state, ours) = (self.state(), self.state().latest_stamp());
        if cluster != state.cluster || !Identity::may_agree(state.identity, identity) {
            Err(Error::OtherCluster(excerpt(cluster)))
        } else if !seen.follows(&ours) && !ours.follows(seen) {
            Err(Error::RecordWentBack)
        } else {
            Ok(())
        }
    }

    pub(super) fn note_stamp(&mut self, stamp: &Stamp) {
        if stamp.follows(&self.state().seen) {
            self.disk.in_time().seen = stamp.clone();
        }
    }

    /// Takes in what the store has. `seen` is the latest record that was known of before asking:
    /// a later one may have been heard of while the answer was on its way.
    pub(super) fn note_record(
        &mut self,
        outside: &mut Outside,
        bytes: Vec<u8>,
        seen: &Stamp,
    ) -> Result<(), RecordError> {
        let record = match &self.record {
            Some(known) if known.bytes == bytes && !known.has_gone_back => {
                Arc::clone(&known.record)
            }
            _ => Arc::new(ClusterRecord::decode(&bytes)?),
        };
        let (stamp, is_same_cluster) = (record.stamp(), self.state().belongs_to(&record));
        if is_same_cluster && stamp.term > self.record_term {
            (self.record_term, outside.must_repeat) = (stamp.term, true);
        }
        if !is_same_cluster || !stamp.follows(seen) {
            if let Some(known) = self.record.as_mut().filter(|_| is_same_cluster) {
                if known.record.stamp().follows(&stamp) {
                    (known.bytes, known.has_gone_back) = (bytes, true);
                }
            }
            return Err(RecordError::Mismatch {
                cluster: record.cluster().to_owned(),
                term: stamp.term,
                node_cluster: self.state().cluster.clone(),
                node_term: seen.term,
                is_same_cluster,
            });
        }

        if self.record.as_ref().is_none_or(|known| stamp.follows(&known.record.stamp())) {
            self.note_stamp(&stamp);
            let state = self.disk.in_time();
            record
                .roster
                .get(&state.name.to_ascii_lowercase())
                .inspect(|&&run| state.runs.forget_before(run));
            state.identity = record.identity.or(state.identity);
            // A node that missed its fence moves on all the same.
            record.term_in_office.into_iter().for_each(|term| self.promise(outside, term));
            self.record = Some(KnownRecord { record, bytes, has_gone_back: false });
        }
        Ok(())
    }

    /// Acts on the reason why a peer has ended a link.
    pub(super) fn heed(&mut self, outside: &mut Outside, refused: Refused) -> Error {
        match refused.cause {
            Cause::Promised(term) => {
                self.note_claim(term);
                self.hear_of(outside, term);
            }
            Cause::RecordWentBack => return Error::RecordWentBack,
            Cause::MustRebuild | Cause::Other => {}
        }
        Error::PeerRefused(refused.reason)
    }

    /// Stops vouching for the node's name until it has caught up.
    pub(super) fn rebuild(&mut self) {
        if self.state().knows_its_votes() {
            self.disk.urgently().forget_its_votes();
        }
    }

    /// Whether an operator has given up on the term that this node's history ends in.
    pub(super) fn is_overruled(&self) -> bool {
        self.state().seen.losses > self.state().losses
    }
}

fn is_overdue(outside: &Outside, since: Option<Instant>) -> bool {
    since.is_some_and(|since| outside.now.duration_since(since) >= outside.config.hang())
}

/// The reason in a message that its receiver has no other use for.
pub(super) fn refusal_in(message: Message<'_>) -> Result<Refused, Error> {
    if let Message::Refused(refused) = message { Ok(refused) } else { Err(Error::Unexpected) }
}

#[cfg(test)]
mod tests;
