//! The operator's questions: why is it stuck, is the policy sound, who may be promoted.

use std::time::Duration;

use fastrand::Rng;
use support::reference::{NAMES, Rule, Voter};
use support::*;
use syncrep::{
    Explanation, Level, Lint, Lsn, Policy, PromotionRefused, Snapshots, Standby, State, SyncRep,
    choose_promotion, choose_promotion_among,
};

fn why(text: &str, snapshots: &Snapshots, level: Level) -> String {
    policy(text).explain(snapshots, Lsn::new(1 << 21), level).to_string()
}

#[test]
fn every_obstacle_is_named() {
    let far = at(1 << 21);
    let snapshots = Snapshots::from_iter([
        (Standby::new("a"), far),
        (Standby::new("twin").identity("a"), far),
        (Standby::new("late").state(State::Catchup), far),
        (Standby::new("base").state(State::Backup), at(0)),
        (Standby::new("mute").voting(false), far),
        (Standby::new("new"), at(0)),
        (Standby::new("w").identity("1"), far),
        (Standby::new("w").identity("2"), far),
        (Standby::new("archive"), positions(0, 1 << 19, 0)),
        (Standby::new("near"), at((1 << 21) - 1)),
        (Standby::new("x\n"), at((1 << 21) - 1023)),
    ]);
    for (text, expected) in [
        ("", "the policy requires no standby"),
        ("a", "enough standbys have it"),
        ("ANY 2 (a, twin)", "needs 2 of (a, twin), has 1: twin shares its identity with a"),
        (
            "ANY 1 (late, base)",
            "needs 1 of (late, base), has 0: late is catching up, base is in backup",
        ),
        (
            "ANY 1 (mute, new)",
            "needs 1 of (mute, new), has 0: mute is non-voting, new has reported no flush",
        ),
        (
            "near, a",
            "needs the first 1 of (near, a), has 0: near is 1 byte behind, a has it but is outranked",
        ),
        ("ANY 3 (a, b, B)", "needs 3 of (a, b, B), has 1: b is not connected"),
        ("ANY 2 (a)", "needs 2 of (a), has 1: no other standby that it lists is connected"),
        ("a, near", "enough standbys have it"),
        (
            "FIRST 2 (near, a, twin2)",
            "needs the first 2 of (near, a, twin2), has 1: near is 1 byte behind, twin2 is not connected",
        ),
        ("ALL (w, b)", "needs all 2 of (w, b), has 1: b is not connected"),
        ("archive", "needs the first 1 of (archive), has 0: archive is 1.5 MB behind"),
        (
            "ANY 1 (\"x\n\", \"\")",
            r#"needs 1 of ("x\n", ""), has 0: x\n is 1023 bytes behind, "" is not connected"#,
        ),
        (
            "ALL (ANY 1 (a), ANY 1 (b))",
            "needs all 2 of (ANY 1 (a), ANY 1 (b)), has 1: a group is unmet [needs 1 of (b), has 0: b is not connected]",
        ),
        (
            "FIRST 1 (ALL (near), ALL (a))",
            "needs the first 1 of (ALL (near), ALL (a)), has 0: a group is unmet [needs all 1 of (near), \
             has 0: near is 1 byte behind], ALL (a) has it but is outranked",
        ),
    ] {
        assert_eq!(why(text, &snapshots, Level::Flush), expected);
    }
    assert!(why("archive", &snapshots, Level::Apply).ends_with("archive does not report apply"));
    assert!(why("archive", &snapshots, Level::Write).ends_with("archive is 2 MB behind"));
    assert!(why("*", &Snapshots::default(), Level::Flush).ends_with("nobody else is connected"));
}

#[test]
fn a_wait_that_timed_out_says_why() {
    let rep = SyncRep::new(policy("ANY 2 (a, b, c)"), Lsn::new(100), 4).unwrap();
    let (_a, mut c) = (connect_at(&rep, "a", 100), connect_at(&rep, "c", 60));
    let mut wait = flush_wait(&rep, 100);
    assert!(wait.block_for(Duration::ZERO).is_err());
    let Some(Explanation::Unmet(shortfall)) = wait.explain() else { panic!("no shortfall") };
    assert_eq!((shortfall.needs(), shortfall.has()), (2, 1));
    assert!(
        shortfall.to_string().ends_with("b is not connected, c is 40 bytes behind"),
        "{shortfall}"
    );

    let Explanation::Unmet(nobody) =
        rep.policy().explain(&Snapshots::default(), Lsn::MAX, Level::Flush)
    else {
        panic!("no shortfall")
    };
    assert_eq!(nobody.has(), 0);

    let confirmed = flush_wait(&rep, 70);
    c.reply(at(70)).unwrap();
    drop(c);
    assert_eq!(confirmed.explain(), None);
    let explain = |offset| rep.explain(Lsn::new(offset), Level::Flush);
    assert_eq!([70, 101].map(explain), [Explanation::Met, Explanation::WalEndsAt(Lsn::new(100))]);
    rep.close();
    assert_eq!(explain(100), Explanation::Closed);
}

fn lints(text: &str, connected: &[&str]) -> Vec<String> {
    let connected: Vec<_> = connected.iter().map(|&name| (name, 1)).collect();
    policy(text).lint_against(&snapshots(&connected)).iter().map(Lint::to_string).collect()
}

#[test]
fn sound_policies_draw_no_warning() {
    let longest = "n".repeat(63);
    for text in
        ["", "a, *", "ANY 5 (*)", "ANY 2 (a, b)", "ALL (ANY 1 (a1, a2), b)", "\"a b\"", &longest]
    {
        assert_eq!(lints(text, &[]), [""; 0], "{text}");
    }
    assert_eq!(lints("ANY 1 (ALL (a, b), ALL (b, c))", &["a", "b"]), [""; 0]);
    assert_eq!(lints("ANY 1 (*)", &["a"]), [""; 0]);
    assert_eq!(lints("node1, node2", &["node2", "nodexy", "1noed", "ndoe2x", "x", "x"]), [""; 0]);
}

#[test]
fn each_slip_draws_its_warning() {
    for (text, connected, expected) in [
        ("ANY 3 (a, b)", &[][..], "ANY 3 (a, b) needs more votes than the 2 that"),
        ("ALL (x, ANY 2 (a))", &[], "ANY 2 (a) needs more votes than the 1 that"),
        ("a, b, A", &[], "\"A\" is listed twice"),
        ("*, a", &[], "\"a\" comes after *"),
        ("\u{feff}a", &[], "\"\\u{feff}a\" has an invisible"),
        ("\"a \"", &[], "has an invisible"),
        ("é", &[], "is not ASCII: PostgreSQL would never"),
        ("\"\"", &[], "a name is empty"),
        ("ANY 1 (“a”)", &[], "\"“a”\" has typographic quotes"),
        ("ANY 1 (\"pg-1”, “pg-2\")", &[], "has typographic quotes"),
        ("\"pg1, x\"", &[], "is one name"),
        ("\"ANY 1 (a)\"", &[], "is one name"),
        ("‚a‛", &[], "has typographic quotes"),
        ("＂a＂", &[], "has typographic quotes"),
        (&"n".repeat(64), &[], "is over 63 bytes"),
        ("node1", &["Node-1"], "\"node1\" is not connected, but \"Node-1\" is"),
        ("node1", &["nod1"], "a typo"),
        ("node1", &["nodel"], "a typo"),
        ("node1", &["ndoe1"], "a typo"),
        ("ANY 2 (*)", &["a", "A"], "\"a\" and \"A\" are connected under one identity"),
        (
            "ALL (ANY 1 (a, x), ANY 1 (a, y), ANY 1 (b, z), ANY 1 (b, c), ANY 1 (c, b))",
            &[],
            "5 copies, but the groups overlap and 2 can",
        ),
        (
            "ALL (ANY 1 (a, b), ANY 1 (b, c))",
            &[],
            "add up to 2 copies, but the groups overlap and 1 can",
        ),
    ] {
        let lints = lints(text, connected);
        assert!(matches!(&lints[..], [only] if only.contains(expected)), "{text}: {lints:?}");
    }
}

#[test]
fn a_typo_is_exactly_one_edit() {
    let words = |length| {
        (0..3_u32.pow(length)).map(move |n| {
            (0..length).map(|place| ['a', 'b', 'é'][(n / 3_u32.pow(place) % 3) as usize]).collect()
        })
    };
    let words: Vec<Vec<char>> = (1..=4).flat_map(words).collect();
    let without = |word: &[char], at: usize| [&word[..at], &word[at + 1..]].concat();
    let drops_one =
        |long: &[char], short: &[char]| (0..long.len()).any(|at| without(long, at) == short);
    for (a, b) in words.iter().flat_map(|a| words.iter().map(move |b| (a, b))) {
        let differ: Vec<_> = (0..a.len().min(b.len())).filter(|&at| a[at] != b[at]).collect();
        let expected = match differ[..] {
            _ if a.len() != b.len() => drops_one(a, b) || drops_one(b, a),
            [x, y] => y == x + 1 && (a[x], a[y]) == (b[y], b[x]),
            _ => differ.len() == 1,
        };
        let [a, b] = [a, b].map(String::from_iter);
        let found = lints(&a, &[&b]).iter().any(|lint| lint.ends_with("a typo?"));
        assert_eq!(found, expected, "{a} and {b}");
    }
}

/// The members in the bit set `members`, each at position 1.
fn voters(members: u32) -> Vec<Voter> {
    let names = NAMES.iter().enumerate().filter(|(slot, _)| members >> slot & 1 == 1);
    let voter = |(slot, &name): (_, &&str)| Voter {
        name: name.into(),
        identity: name.into(),
        slot,
        position: 1,
    };
    names.map(voter).collect()
}

const SUBSETS: std::ops::Range<u32> = 0..1 << NAMES.len();

#[test]
fn the_fewest_copies_are_those_that_brute_force_finds() {
    let (mut rng, mut warned) = (Rng::with_seed(3), 0);
    for rule in (0..1000).map(|_| Rule::random(&mut rng)) {
        let satisfying = SUBSETS.filter(|&members| rule.decide(&voters(members)).is_some());
        let fewest = satisfying.map(|members| members.count_ones() as usize).min();
        for lint in policy(&rule.to_string()).lint() {
            if let Lint::FewerCopies { enough, .. } = lint {
                assert_eq!(Some(enough), fewest, "{rule}");
                warned += 1;
            }
        }
    }
    assert!(warned > 50);
}

#[test]
fn the_largest_overlapping_policy_is_linted() {
    let group = format!("ANY 1 ({})", Vec::from_iter((0..2047).map(|n| n.to_string())).join(","));
    let lints = policy(&format!("ALL ({group}, {group})")).lint();
    assert!(matches!(lints[..], [Lint::FewerCopies { apparent: 2, enough: 1, .. }]));
}

#[test]
fn promotion_in_the_usual_cases() {
    let at = |offset| Some(Lsn::new(offset));
    let refusal =
        choose_promotion(&[policy("ANY 1 (a, b)")], &[("a", None), ("b", at(9)), ("z", None)]);
    let expected = r#"["a"] cannot be reached, and could have satisfied ANY 1 (a, b) alone"#;
    assert_eq!(refusal.unwrap_err().to_string(), expected);

    let five = [("a", None), ("b", at(5)), ("c", at(9)), ("d", None), ("e", at(9))];
    assert_eq!(choose_promotion(&[policy("ANY 3 (*)")], &five), Ok(2));
    assert!(choose_promotion(&[policy("b, c, d")], &five).is_err(), "d may have been synchronous");
    assert!(choose_promotion(&[policy("gone"), policy("b")], &five).is_err(), "not a known member");
    let unnamed = [("w", None), ("w", None), ("w", at(1))];
    assert!(choose_promotion(&[policy("ANY 2 (w)")], &unnamed).is_err(), "each entry is a copy");

    for policies in [&[][..], &[policy("b"), Policy::empty()]] {
        assert_eq!(choose_promotion(policies, &five), Err(PromotionRefused::Unreplicated));
    }
    let nobody = choose_promotion(&[policy("ANY 2 (a)")], &[("a", None)]);
    assert_eq!(nobody, Err(PromotionRefused::NobodyReachable));
}

/// For every set of failures, and every set of standbys that could have confirmed a commit alone:
/// the choice holds that commit. And a refusal means that some such set has failed entirely.
#[test]
fn promotion_is_safe_and_refused_only_when_it_must_be() {
    let (mut rng, mut chosen) = (Rng::with_seed(4), 0);
    for _ in 0..60 {
        let rules: Vec<_> = (0..rng.usize(1..=2)).map(|_| Rule::random(&mut rng)).collect();
        let policies: Vec<_> = rules.iter().map(|rule| policy(&rule.to_string())).collect();
        let confirms = |&set: &u32| rules.iter().any(|rule| rule.decide(&voters(set)).is_some());
        let quorums: Vec<u32> = SUBSETS.filter(confirms).collect();
        for (failed, &holders) in
            SUBSETS.flat_map(|failed| quorums.iter().map(move |q| (failed, q)))
        {
            let flushed =
                |n: usize| Lsn::new(u64::from(holders >> n & 1) * 100 + (n as u64 * 5) % 7);
            let members: Vec<_> = (0..NAMES.len())
                .map(|n| (NAMES[n], (failed >> n & 1 == 0).then(|| flushed(n))))
                .collect();
            match choose_promotion(&policies, &members) {
                Ok(index) => {
                    assert!(members[index].1 >= Some(Lsn::new(100)), "{policies:?} {members:?}");
                    chosen += 1;
                }
                Err(_) => assert!(quorums.contains(&failed), "{policies:?} {members:?}"),
            }
        }
    }
    assert!(chosen > 10_000);
}

/// A member is safe unless those that are unreachable or ahead of it could have confirmed a commit.
#[test]
fn a_member_that_may_not_lead_is_never_chosen_and_its_wal_still_counts() {
    let (mut rng, mut past_a_witness, mut behind) = (Rng::with_seed(15), 0, 0);
    for _ in 0..5000 {
        let rule = Rule::random(&mut rng);
        let members = NAMES.map(|name| (name, (rng.u8(..8) > 0).then(|| Lsn::new(rng.u64(1..4)))));
        let leaders: Vec<_> = NAMES.into_iter().filter(|_| rng.u8(..3) == 0).collect();
        let is_safe = |&(name, flushed): &(&str, Option<Lsn>)| {
            let ahead = (0..).zip(members).filter(|&(_, (_, at))| at.is_none() || at > flushed);
            let could_confirm = rule.decide(&voters(ahead.map(|(n, _)| 1 << n).sum())).is_some();
            leaders.contains(&name) && flushed.is_some() && !could_confirm
        };
        let policies = [policy(&rule.to_string())];
        match choose_promotion_among(&policies, &members, |name| leaders.contains(&name)) {
            Ok(index) => {
                assert!(is_safe(&members[index]), "{rule} {members:?}");
                past_a_witness += usize::from(members.iter().any(|it| it.1 > members[index].1));
            }
            Err(refusal) => {
                assert!(!members.iter().any(is_safe), "{rule} {members:?}");
                behind += usize::from(matches!(refusal, PromotionRefused::Behind { .. }));
            }
        }
    }
    assert!(past_a_witness > 300 && behind > 300, "{past_a_witness}, {behind}");

    let members = [("a", Some(Lsn::new(1))), ("w", Some(Lsn::new(2)))];
    let refusal =
        |leader| choose_promotion_among(&[policy("a, w")], &members, |name| name == leader);
    assert_eq!(refusal("x"), Err(PromotionRefused::NobodyMayLead));
    assert_eq!(
        refusal("a").unwrap_err().to_string(),
        r#""a" could lack commits, until it catches up with ["w"], which may not lead"#
    );
}
