//! A coordinator that belongs to one primary's term, and the check of a standby's history.

use std::time::Instant;

use super::{History, Term};
use crate::coordinator::{SyncRep, TooManySlots};
use crate::decide::Succession;
use crate::lsn::Lsn;
use crate::policy::Policy;
use crate::sender::{Disconnect, Sender};

impl SyncRep {
    /// Like [`named`](Self::named), for the primary of the latest term in `history`.
    ///
    /// A standby has no vote until its flush has reached the start of that term, which is the *floor*. So
    /// the WAL that the primary inherited is confirmed as a whole or not at all. For example, with a floor
    /// of 100, two standbys at 90 confirm nothing under `ANY 2`. Their logs still end in an old term, so a
    /// node whose log ends in a later term could win a failover and replace those bytes.
    ///
    /// This is for hosts that keep a cluster record of their own. The [engine](crate::engine) makes
    /// its own coordinators.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn in_term(
        name: &str,
        history: History,
        policy: Policy,
        wal_end: Lsn,
        slots: usize,
    ) -> Result<Self, TooManySlots> {
        Self::succeeding(Some(history.succession(None)), name, policy, wal_end, slots)
    }

    /// The log's history, if the coordinator was built with [`in_term`](Self::in_term).
    pub fn history(&self) -> Option<&History> {
        self.succession()?.attachment.downcast_ref()
    }

    /// The term that all confirmations belong to, if the coordinator was built with
    /// [`in_term`](Self::in_term).
    pub fn term(&self) -> Option<Term> {
        self.history().map(History::term)
    }
}

impl History {
    /// For the coordinator of its latest term, on the node called `primary`.
    pub(crate) fn succession(self, primary: Option<String>) -> Succession {
        Succession { floor: self.start(), primary, attachment: Box::new(self) }
    }
}

impl Sender {
    /// Like [`start`](Self::start), for a standby that has `promised` a term, and whose durable log
    /// has `history` and ends at `flushed`. Returns where the standby must truncate that log.
    ///
    /// Send the standby that position and the coordinator's [history](SyncRep::history). The standby must
    /// durably truncate its log, then durably store the history, and only then reply. The sender offers no
    /// WAL before that reply. A coordinator without a history is taken to be in the
    /// [first term](Term::FIRST).
    ///
    /// # Errors
    ///
    /// [`Disconnect::Deposed`] if the standby has promised a later term. Another [`Disconnect`] if the
    /// standby has more of this term's WAL than the primary, or the connection has already failed.
    pub fn start_from_history(
        &mut self,
        history: &History,
        flushed: Lsn,
        promised: Term,
        now: Instant,
    ) -> Result<Lsn, Disconnect> {
        let rep = self.handle().rep();
        let (ours, promised) =
            (rep.history().cloned().unwrap_or_default(), promised.max(history.term()));
        if promised > ours.term() {
            rep.close();
            self.fail(Disconnect::Deposed(promised.get()));
        }
        // Our own end is not given as a limit. If the standby has more of our latest term than we
        // have, then we have lost WAL that we sent. That must be refused, and not hidden by a
        // truncation.
        let start = history.common_prefix(flushed, &ours, Lsn::MAX);
        self.start_truncated(start, now).map(|()| start)
    }
}
