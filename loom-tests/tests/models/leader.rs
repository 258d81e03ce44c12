//! Committers on other threads meet the engine of a primary: in its queue, and as its term ends.

use std::task::{Context, Waker};

use loom::thread;
use syncrep_modelled::Unconfirmed;
use syncrep_modelled::driver::{Error, Leader};

use crate::explore::Bound;
use crate::host::{Host, block_on, explore};

fn submitting(leader: &Leader, record: u8) -> thread::JoinHandle<Result<usize, Unconfirmed>> {
    let leader = leader.clone();
    thread::spawn(move || block_on(leader.submit(&[record])).map(|it| it.lsn().get() as usize))
}

#[test]
fn each_record_reaches_the_log_at_the_position_that_it_was_given() {
    explore("", Bound::Preemptions(2), || {
        let (mut host, leader) = Host::leading(1);
        let committers = [b'x', b'y'].map(|record| (record, submitting(&leader, record)));
        host.run_until(|host| host.nodes[0].log.len() == 2);
        for (record, committer) in committers {
            assert_eq!(host.nodes[0].log[committer.join().unwrap().unwrap() - 1], record);
        }
    });
}

#[test]
fn a_committer_that_gives_up_its_turn_passes_it_on() {
    explore("", Bound::Preemptions(2), || {
        let (mut host, leader) = Host::leading(1);
        block_on(leader.submit(b"x")).unwrap();
        let impatient = leader.clone();
        let mut turn = Box::pin(async move { impatient.submit(b"y").await });
        assert!(turn.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let (giving_up, next) = (thread::spawn(move || drop(turn)), submitting(&leader, b'z'));
        host.run_until(|host| host.nodes[0].log == b"xz");
        assert_eq!((giving_up.join().unwrap(), next.join().unwrap()), ((), Ok(2)));
    });
}

#[test]
fn the_end_of_the_term_reaches_every_committer_and_the_engine() {
    explore("", Bound::Preemptions(1), || {
        let (mut host, leader) = Host::leading(1);
        block_on(leader.submit(b"x")).unwrap();
        let (committing, ending) = (leader.clone(), leader.clone());
        let commit = thread::spawn(move || block_on(committing.commit(b"y")));
        let end = thread::spawn(move || ending.step_down());
        host.run_until(|host| host.nodes[0].engine.leader().is_none());
        end.join().unwrap();
        match commit.join().unwrap() {
            Err(Unconfirmed::NotAppended) => assert!(!host.nodes[0].log.contains(&b'y')),
            outcome => assert_eq!(outcome.map(drop), Err(Unconfirmed::Closed)),
        }
    });
}

#[test]
fn the_end_of_the_term_empties_the_line_with_no_help_from_the_engine() {
    explore("", Bound::Exhaustive, || {
        let (_host, leader) = Host::leading(1);
        block_on(leader.submit(b"x")).unwrap();
        let lining_up = submitting(&leader, b'y');
        leader.step_down();
        assert_eq!(lining_up.join().unwrap(), Err(Unconfirmed::NotAppended));
    });
}

#[test]
fn a_request_for_a_policy_is_answered_or_refused() {
    for is_shut_down in [false, true] {
        explore(&format!("shut down: {is_shut_down}"), Bound::Preemptions(2), move || {
            let (mut host, leader) = Host::leading(1);
            let asking = leader.clone();
            let request = thread::spawn(move || block_on(asking.set_policy("b".parse().unwrap())));
            if is_shut_down {
                host.nodes[0].engine.shut_down(host.now);
                assert!(matches!(request.join().unwrap(), Err(Error::NotPrimary)));
            } else {
                host.run_until(|_| leader.rep().policy().names().eq(["b"]));
                request.join().unwrap().unwrap();
            }
        });
    }
}

#[test]
fn a_commit_that_races_with_a_hand_over_is_on_the_successor_or_in_no_log() {
    explore("", Bound::Preemptions(2), || {
        let (mut host, leader) = Host::leading(2);
        let commit = thread::spawn(move || block_on(leader.commit(b"x")));
        host.nodes[0].engine.hand_over("b");
        host.run_until(|host| host.nodes[1].engine.leader().is_some());
        let expected: &[u8] = match commit.join().unwrap() {
            Err(Unconfirmed::NotAppended) => b"",
            outcome => outcome.map(|_| b"x").unwrap(),
        };
        assert!(host.nodes.iter().all(|node| node.log == expected));
        assert_eq!(host.nodes[0].confirmed_when_dialled, expected.len() as u64);
    });
}

#[test]
fn a_committer_that_has_lined_up_for_a_hand_over_goes_on_if_that_is_given_up() {
    explore("", Bound::Preemptions(2), || {
        let (mut host, leader) = Host::leading(2);
        let committer = submitting(&leader, b'x');
        let hand_over = host.nodes[0].engine.hand_over("b");
        host.step(0);
        host.nodes[0].engine.cancel(hand_over);
        host.nodes[1].engine.shut_down(host.now);
        host.run_until(|host| host.nodes[0].log == b"x");
        assert_eq!(committer.join().unwrap(), Ok(1));
    });
}
