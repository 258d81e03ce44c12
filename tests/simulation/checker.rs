//! The linearizability checker, against a search through every order.

use support::linearizable::{History, INITIAL};

#[derive(Clone, Copy, Debug)]
struct Call {
    is_write: bool,
    value: u64,
    began: u64,
    /// `u64::MAX` for a write that is in doubt. It can always go last.
    returned: u64,
}

fn has_a_valid_order(calls: &[Call], current: u64) -> bool {
    calls.is_empty()
        || calls.iter().enumerate().any(|(index, call)| {
            calls.iter().all(|other| other.returned >= call.began)
                && (call.is_write || call.value == current)
                && has_a_valid_order(&[&calls[..index], &calls[index + 1..]].concat(), call.value)
        })
}

#[test]
fn the_checker_agrees_with_a_search_through_every_order() {
    let (mut rng, mut verdicts) = (fastrand::Rng::with_seed(1), [0; 2]);
    for _ in 0..20_000 {
        let (writes, mut history) = (rng.u64(1..=3), History::default());
        let calls = Vec::from_iter((1..=writes + rng.u64(1..=3)).map(|number| {
            let (is_write, began) = (number <= writes, rng.u64(..10));
            let value = if is_write { number } else { rng.u64(..=writes) };
            let is_in_doubt = is_write && rng.u8(..5) == 0;
            let returned = if is_in_doubt { u64::MAX } else { began + rng.u64(..5) };
            Call { is_write, value, began, returned }
        }));
        for &Call { is_write, value, began, returned } in &calls {
            if is_write {
                history.write_began(value, began);
                history.write_returned(value, returned);
            } else {
                history.read(value, began, returned);
            }
        }
        let expected = has_a_valid_order(&calls, INITIAL);
        assert_eq!(history.check().is_ok(), expected, "{calls:?}");
        verdicts[usize::from(expected)] += 1;
    }
    assert!(verdicts.iter().all(|&count| count > 2000), "{verdicts:?}");
}
