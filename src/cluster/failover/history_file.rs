//! PostgreSQL's timeline history files. Each line has a timeline, and the position at which it was
//! left. The latest timeline is only in the file's name.

use std::fmt::Write;

use super::{History, HistoryError, Term};
use crate::limits;
use crate::lsn::Lsn;
use crate::text::excerpt;

impl History {
    /// Reads the history file of `timeline`. Timeline 1 has none: pass no bytes.
    ///
    /// Comments, blank lines and the reasons for the switches are ignored.
    ///
    /// ```
    /// # use syncrep::failover::{History, Term};
    /// let file = "1\t0/3000000\tno recovery target specified\n";
    /// let history = History::from_timeline_file(Term::new(2), file.as_bytes())?;
    /// assert_eq!(history.start(), "0/3000000".parse()?);
    /// assert_eq!(history.to_timeline_file()?, ("00000002.history".into(), file.into()));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If a line cannot be parsed, the file has no entries (except for timeline 1), or the timelines do not
    /// rise or are too many.
    pub fn from_timeline_file(timeline: Term, content: &[u8]) -> Result<Self, HistoryError> {
        let (mut terms, mut start) = (Vec::new(), Lsn::ZERO);
        // A reason may quote the name of a restore point, in any encoding.
        for (line, number) in String::from_utf8_lossy(content).lines().zip(1..) {
            let line = line.trim();
            if !line.is_empty() && !line.starts_with('#') {
                let syntax = || HistoryError::Syntax { line: number, text: excerpt(line) };
                let (term, end) = parse_line(line).ok_or_else(syntax)?;
                push(&mut terms, term, start)?;
                start = end;
            }
        }
        let is_empty = terms.is_empty();
        push(&mut terms, timeline, start)?;
        if is_empty && timeline != Term::FIRST {
            return Err(HistoryError::EmptyFile(timeline));
        }
        Self::from_terms(terms).ok_or(HistoryError::TooManyTerms)
    }

    /// The name and the content of the file in which PostgreSQL would keep this history.
    ///
    /// # Errors
    ///
    /// If a term does not fit in a timeline.
    pub fn to_timeline_file(&self) -> Result<(String, String), HistoryError> {
        self.iter().try_for_each(|(term, _)| check_timeline(term))?;
        let mut content = String::new();
        for ((term, _), (_, end)) in self.iter().zip(self.iter().skip(1)) {
            // Writing to a string cannot fail.
            let _ = writeln!(content, "{term}\t{end}\tno recovery target specified");
        }
        Ok((format!("{:08X}.history", self.term().get()), content))
    }
}

fn parse_line(line: &str) -> Option<(Term, Lsn)> {
    let mut words = line.split_whitespace();
    Some((Term::new(words.next()?.parse().ok()?), words.next()?.parse().ok()?))
}

fn push(terms: &mut Vec<(Term, Lsn)>, term: Term, start: Lsn) -> Result<(), HistoryError> {
    check_timeline(term)?;
    if let Some(&(latest, _)) = terms.last().filter(|&&(latest, _)| term <= latest) {
        return Err(HistoryError::NotLater { term, latest });
    }
    // A promoted standby lists the timeline that it was heading for, even if it never got there.
    terms.truncate(terms.partition_point(|&(_, earlier)| earlier <= start));
    terms.push((term, start));
    if terms.len() > limits::HISTORY_TERMS { Err(HistoryError::TooManyTerms) } else { Ok(()) }
}

fn check_timeline(term: Term) -> Result<(), HistoryError> {
    let fits = (1..=u64::from(u32::MAX)).contains(&term.get());
    if fits { Ok(()) } else { Err(HistoryError::NotATimeline(term)) }
}
