//! Where a term meets the coordinator's threads.

use syncrep_modelled::failover::{History, Term};
use syncrep_modelled::{Lsn, SyncRep};

use crate::explore::{Bound, explore};
use crate::world::{BOTH, World};

#[test]
fn no_race_of_replies_confirms_below_the_floor() {
    for policy in BOTH {
        explore(policy, Bound::Preemptions(2), move || {
            let history = History::default().begin(Term::new(2), Lsn::new(100)).unwrap();
            let world = World::around(
                SyncRep::in_term("", history, policy.parse().unwrap(), Lsn::new(200), 4).unwrap(),
            );
            let (a, b) = (world.connect_at("a", 100), world.connect_at("b", 90));
            let a = a.replying_meanwhile(90);
            let _peers = (b.replying(100), a.join().unwrap());
            assert!([0, 100].contains(&world.flushed()), "{} is confirmed", world.flushed());
        });
    }
}

#[test]
fn a_confirmation_is_never_credited_to_a_policy_that_does_not_vouch_for_it() {
    explore("", Bound::Preemptions(2), || {
        let world = World::hinted("a");
        let _a = world.connect_at("a", 100);
        let confirmed = world.wait(100).block().unwrap();
        let change = world.spawn(|world| world.set_policy("b"));
        let versions = world.rep.confirmed_under(confirmed);
        change.join().unwrap();
        assert_eq!(versions.start().get(), 1, "b has confirmed nothing");
    });
}
