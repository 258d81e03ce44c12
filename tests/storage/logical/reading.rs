//! How much work it takes to read a transaction back. The kernel counts what this thread reads.

#![cfg(target_os = "linux")]

use std::task::Poll;

use super::*;

fn bytes_read_by<T>(work: impl FnOnce() -> T) -> (u64, T) {
    let so_far = || {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        counters.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse::<u64>().ok()).unwrap()
    };
    let (before, result) = (so_far(), work());
    (so_far() - before, result)
}

#[test]
fn savepoints_in_any_order_are_read_back_at_a_small_multiple_of_what_was_spilled() {
    const ROUNDS: u64 = 30_000;
    type Order = fn(u64) -> u64;
    let orders: [(Order, Order); 4] = [
        (|_| 5, |n| 2 * n),
        (|_| ROUNDS + 1, |n| 2 * n),
        (|n| 2 * (n % 100) * (ROUNDS / 100) + 3, |n| 2 * (ROUNDS + 1 - n)),
        (
            |n| n.wrapping_mul(0x9E37_79B9_7F4A_7C15) | 1,
            |n| n.wrapping_mul(0x9E37_79B9_7F4A_7C15) << 1,
        ),
    ];
    for (outer, inner) in orders {
        let directory = scratch();
        let mut buffer = ReorderBuffer::open(slot(&directory).1, Lsn::ZERO, BUDGET).unwrap();
        let round =
            |n| [change_in(1, Some(outer(n))), change_in(1, Some(inner(n))), abort_in(1, inner(n))];
        feed(&mut buffer, &Vec::from_iter((1..=ROUNDS).flat_map(round))).unwrap();
        let spilled = spill_bytes(directory.path());
        let (bytes, rows) = bytes_read_by(|| read(buffer.push(Lsn::MAX, commit(1)).unwrap()));
        assert!(rows.unwrap().into_iter().eq((0..ROUNDS).map(|n| 3 * n + 1)));
        assert!(bytes < spilled * 3 / 2, "{bytes} bytes were read, of {spilled}");
    }
}

/// A transaction of 20 MB, whose only change for the consumer is its last.
fn long_transaction(directory: &Path, record: Record<'_>) -> Subscriber {
    let (publication, lease) = (Publication::new(), slot(directory).1);
    publication.add_table(T, Lsn::ZERO).unwrap();
    publication.advance(Lsn::MAX);
    Subscriber::create(&lease, &publication, Some(Lsn::ZERO)).unwrap();
    let mut subscriber = Subscriber::open(lease, &publication, Lsn::ZERO, BUDGET).unwrap();
    push(&mut subscriber, &Vec::from_iter((1..150_000).map(|lsn| (lsn, record))));
    push(&mut subscriber, &[(200_000, abort_in(1, 2)), (200_000, change(1))]);
    subscriber
}

#[test]
fn changes_to_a_table_that_is_not_published_are_not_kept() {
    let (directory, table) = (scratch(), TableId::new(9));
    let record = Record::Change { xid: Xid::new(1), subtransaction: None, table, data: &[7; 100] };
    let mut subscriber = long_transaction(directory.path(), record);
    assert_eq!(spill_bytes(directory.path()), 0);
    assert_eq!(push(&mut subscriber, &[(200_001, commit(1))]), [200_000]);
}

#[test]
fn a_poll_reads_a_bounded_part_of_what_was_rolled_back() {
    let directory = scratch();
    let mut subscriber = long_transaction(directory.path(), change_in(1, Some(2)));
    let mut transaction = subscriber.push(Lsn::MAX, commit(1)).unwrap().unwrap();
    let mut poll = || transaction.poll_change().unwrap().map(|it| it.map(|it| it.lsn().get()));
    let polls = Vec::from_iter((0..20).map(|_| bytes_read_by(&mut poll)));
    assert!(polls.iter().all(|&(bytes, _)| bytes < 2 << 20), "{polls:?}");
    let ready = polls.into_iter().map(|(_, polled)| polled).skip_while(Poll::is_pending);
    assert!(ready.eq([Some(200_000), None].map(Poll::Ready)));
}
