use crate::cluster::engine::rig::*;

#[test]
fn a_primary_that_no_fence_reaches_finds_out_from_the_record() {
    let (mut cluster, leader) = Cluster::led("ANY 1 (a, b, c)");
    cluster.fence("b");
    cluster.pass(TIMEOUT / 2);
    assert!(leader.rep().is_closed());
}

#[test]
fn a_standby_that_missed_its_fence_leaves_a_primary_that_cannot_find_out() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["record"];
    cluster.change_record(|record| {
        record.raise_term_beyond(Term::FIRST)?;
        record.term_in_office = Some(record.term());
        Ok(())
    });
    cluster.pass(TIMEOUT / 2);
    assert_eq!(cluster.state("c").promised.get(), 3);
}

#[test]
fn a_load_that_hangs_does_not_put_off_the_next() {
    let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
    cluster.node("a").hangs = &["record"];
    cluster.pass(2 * TIMEOUT);
    assert_eq!((cluster.trace("a", &["record"]).len(), cluster.node("a").held.len()), (4, 2));
}

#[test]
fn a_term_is_believed_only_if_the_record_has_it_or_may_have() {
    for (term, has_store, is_believed) in
        [(5, true, false), (1 << 40, true, false), (5, false, true), (1 << 40, false, false)]
    {
        let (mut cluster, _) = Cluster::led("ANY 1 (a, b, c)");
        let mut fence = cluster.fence("c");
        fence.term = Term::new(term);
        cluster.node("b").hangs = if has_store { &[] } else { &["record"] };
        let peer = cluster.call("b", &Message::Fence(fence));
        cluster.pass(MOMENT);
        let refusal = format!("the cluster record has never had term {term}");
        assert_eq!(cluster.refusal(peer), Some(refusal).filter(|_| !is_believed));
        assert_eq!(cluster.state("b").promised.get() == term, is_believed);
    }
}
