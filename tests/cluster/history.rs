use fastrand::Rng;
use syncrep::failover::{History, HistoryError, Term};
use syncrep::{Lsn, limits};

use crate::rig::history;

/// Each byte of these logs is the term that wrote it.
#[test]
fn the_common_prefix_is_what_two_logs_really_share() {
    for seed in 0..300 {
        let mut rng = Rng::with_seed(seed);
        let mut logs = vec![(History::default(), vec![1; rng.usize(..5)])];
        for term in 2..8 {
            let (history, log) = &logs[rng.usize(..logs.len())];
            let mut log = log[..rng.usize(..=log.len())].to_vec();
            let history = history.begin(Term::new(term), Lsn::new(log.len() as u64)).unwrap();
            log.extend(vec![term; rng.usize(..5)]);
            logs.push((history, log));
        }
        for _ in 0..20 {
            let [(a, a_log), (b, b_log)] = [(); 2].map(|()| {
                let (history, log) = &logs[rng.usize(..logs.len())];
                (history, &log[..rng.usize(..=log.len())])
            });
            let shared = a_log.iter().zip(b_log).take_while(|(a, b)| a == b).count() as u64;
            let ends = [a_log, b_log].map(|log| Lsn::new(log.len() as u64));
            assert_eq!(a.common_prefix(ends[0], b, ends[1]).get(), shared, "{a:?} {b:?} {ends:?}");
        }
    }
}

#[test]
fn a_term_that_wrote_nothing_stays_and_one_that_was_not_reached_goes() {
    let empty = history(&[(2, 100), (3, 100)]);
    assert_eq!(format!("{empty:?}"), "{1: 0/0, 2: 0/64, 3: 0/64}");
    assert_eq!([99, 100].map(|end| empty.last_term(end.into()).get()), [1, 3]);
    assert_eq!(empty.begin(Term::new(4), 99.into()), Ok(history(&[(4, 99)])));
    assert_eq!(
        empty.begin(Term::new(3), 99.into()).unwrap_err().to_string(),
        "term 3 cannot follow term 3"
    );
}

#[test]
fn two_promotions_to_one_timeline_part_at_the_earlier() {
    let (a, b) = (history(&[(2, 100)]), history(&[(2, 150)]));
    assert_eq!(a.common_prefix(900.into(), &b, 900.into()), Lsn::new(100));
}

fn read(timeline: u64, content: impl AsRef<[u8]>) -> Result<History, HistoryError> {
    History::from_timeline_file(Term::new(timeline), content.as_ref())
}

#[test]
fn files_that_postgres_wrote_are_read() {
    let twice = include_bytes!("../data/timelines/promoted-twice/00000003.history");
    let twice = read(3, twice).unwrap();
    assert_eq!(twice.iter().map(|(term, _)| term.get()).collect::<Vec<_>>(), [1, 2, 3]);
    let (name, content) = twice.to_timeline_file().unwrap();
    assert_eq!((&*name, read(3, content)), ("00000003.history", Ok(twice)));

    // Recovery was heading for timeline 2, and stopped before that began.
    let short = include_bytes!("../data/timelines/stopped-short/00000003.history");
    assert_eq!(
        read(3, short).unwrap().iter().map(|(term, _)| term.get()).collect::<Vec<_>>(),
        [1, 3]
    );
    assert_eq!(read(1, ""), Ok(History::default()));
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = history(&[(3, 0x10), (0x1A, 0x1_0000_00AB)]);
    for content in [
        &b"1\t0/10\twhy\n\n3\t1/AB\twhy\n"[..],
        b"1\t0/10\twhy\r\n\r\n3\t1/AB\twhy\r\n",
        b"1\t0/10\tat restore point \"x\r2 0/20\"\n3\t1/AB\twhy",
        b"1\t0/10\n3\t1/000000ab",
        b"# a comment\n  1   0/10   at restore point \"caf\xE9\"\n\t3 1/AB \n",
    ] {
        assert_eq!(read(0x1A, content), Ok(expected.clone()), "{}", content.escape_ascii());
    }
    assert_eq!(expected.to_timeline_file().unwrap().0, "0000001A.history");
}

#[test]
fn a_bad_file_is_refused_with_its_cause() {
    for (timeline, content, message) in [
        (
            3,
            &b"1\t0/10\n\r\n2\n"[..],
            "line 3 of the history file is \"2\", not a timeline and a position as in \"1 0/3000000\"",
        ),
        (3, b"2\t0/10\n1\t0/20\n", "term 1 cannot follow term 2"),
        (2, b"1\t0/10\n2\t0/20\n", "term 2 cannot follow term 2"),
        (2, b"0\t0/10\n", "term 0 cannot be a PostgreSQL timeline"),
        (1 << 32, b"", "term 4294967296 cannot be a PostgreSQL timeline"),
        (2, b"# nothing\n", "the history file of timeline 2 is empty"),
        (
            2,
            b"\xEF\xBB\xBF1 0/10",
            "line 1 of the history file is \"\\u{feff}1 0/10\", not a timeline and a position as in \"1 0/3000000\"",
        ),
    ] {
        assert_eq!(read(timeline, content).unwrap_err().to_string(), message);
    }
    assert!(history(&[(1 << 32, 5)]).to_timeline_file().is_err());
}

pub fn longest() -> History {
    let lines: String =
        (1..limits::HISTORY_TERMS).map(|term| format!("{term} 0/{term:X}\n")).collect();
    read(limits::HISTORY_TERMS as u64, lines).unwrap()
}

#[test]
fn a_history_has_a_limit() {
    assert_eq!(longest().begin(Term::new(u64::MAX), Lsn::MAX), Err(HistoryError::TooManyTerms));
    let lines: String = (1..=limits::HISTORY_TERMS).map(|term| format!("{term} 0/1\n")).collect();
    assert_eq!(read(1 << 30, lines), Err(HistoryError::TooManyTerms));
}
