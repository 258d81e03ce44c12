//! Policies as data.

use fastrand::Rng;
use support::policy;
use support::reference::{NAMES, Rule};
use syncrep::{InvalidPolicy, Lint, Member, Method, Policy, limits};

fn rebuild(policy: &Policy) -> Result<Policy, InvalidPolicy> {
    let members = policy.members().map(|member| match member {
        Member::Group(inner) => rebuild(&inner).map(Member::Group),
        other => Ok(other),
    });
    Policy::new(policy.method().unwrap(), members.collect::<Result<Vec<_>, _>>()?)
}

#[test]
fn a_policy_is_walked_in_the_order_of_its_text() {
    let nested = policy(r#"ALL (z, FIRST 1 (B, "pg-1"), ANY 2 (b, Z, a))"#);
    assert_eq!(nested.method(), Some(Method::All));
    assert_eq!(Vec::from_iter(nested.names()), ["z", "B", "pg-1", "a"]);
    let inner = [policy(r#"B, "pg-1""#), policy("ANY 2 (b, Z, a)")].map(Member::Group);
    assert_eq!(Vec::from_iter(nested.members()), [&["z".into()], &inner[..]].concat());

    let open = policy("2 (a, *)");
    assert_eq!(Vec::from_iter(open.members()), ["a".into(), Member::Wildcard]);
    assert_eq!((open.method(), Vec::from_iter(open.names())), (Some(Method::First(2)), vec!["a"]));
    let empty = Policy::empty();
    assert_eq!((empty.method(), empty.members().len(), empty.names().count()), (None, 0, 0));
}

#[test]
fn names_stay_names() {
    let names = ["a, b", "ANY", "all", "\"", "", "1", "x) y", "é\n"];
    let built = Policy::new(Method::Any(2), names).unwrap();
    assert_eq!(Vec::from_iter(policy(&built.to_string()).names()), names);
    assert_eq!(Policy::new(Method::Any(1), ["*"]), Err(InvalidPolicy::WildcardAsName));
    assert_eq!(built.replace("1", "*"), Err(InvalidPolicy::WildcardAsName));
    assert_eq!(policy("a, *").remove("*"), Err(InvalidPolicy::NotListed("*".into())));
}

#[test]
fn members_are_replaced_and_removed_at_every_depth() {
    let zones = policy("ALL (ANY 2 (a1, a2, B1), ANY 1 (b1, b2), c)");
    let expect = |text| Ok(policy(text));
    assert_eq!(zones.replace("b1", "p"), expect("ALL (ANY 2 (a1, a2, p), ANY 1 (p, b2), c)"));
    assert_eq!(zones.replace("c", "C"), expect("ALL (ANY 2 (a1, a2, B1), ANY 1 (b1, b2), C)"));
    assert_eq!(zones.remove("b1"), expect("ALL (ANY 2 (a1, a2), ANY 1 (b2), c)"));
    assert_eq!(zones.remove("C"), expect("ALL (ANY 2 (a1, a2, B1), ANY 1 (b1, b2))"));
    assert_eq!(policy("ANY 3 (a, *)").remove("a"), expect("ANY 3 (*)"));
}

#[test]
fn a_bad_result_is_refused_with_its_cause() {
    let too_few =
        |needs, has| format!("a group would need {needs} of its members, and have only {has}");
    let zones = policy("ALL (ANY 1 (a1), ANY 1 (b1, b2))");
    for (result, message) in [
        (policy("ANY 2 (a, b)").remove("a"), too_few(2, 1)),
        (policy("ANY 2 (a, b, B)").remove("a"), too_few(2, 1)),
        (policy("ALL (a)").remove("a"), too_few(1, 0)),
        (zones.remove("a1"), too_few(1, 0)),
        (Policy::new(Method::All, [""; 0]), too_few(1, 0)),
        (Policy::new(Method::First(3), ["a", "b"]), too_few(3, 2)),
        (zones.replace("a1", "B2"), r#"the policy already lists "B2""#.into()),
        (Policy::new(Method::Any(1), ["a", "A"]), r#"the policy already lists "A""#.into()),
        (zones.replace("x", "y"), r#"the policy does not list "x""#.into()),
        (Policy::empty().remove("x"), r#"the policy does not list "x""#.into()),
        (Policy::new(Method::Any(0), ["a"]), "the count 0 is not between 1 and 2147483647".into()),
    ] {
        assert_eq!(result.unwrap_err().to_string(), message);
    }
    assert_eq!(Policy::new(Method::All, [Policy::empty()]), Err(InvalidPolicy::EmptyGroup));
    assert_eq!(Policy::new(Method::All, [Member::Wildcard]), Err(InvalidPolicy::NestedWildcard));
    assert_eq!(Policy::new(Method::Any(1), [policy("*")]), Err(InvalidPolicy::NestedWildcard));
}

#[test]
fn the_limits_are_those_of_the_text() {
    let any = |members: &mut dyn Iterator<Item = String>| Policy::new(Method::Any(1), members);
    let names = || (0..).map(|n| format!("s{n}"));
    let largest = any(&mut names().take(limits::POLICY_MEMBERS)).unwrap();
    assert_eq!(policy(&largest.to_string()), largest);
    assert_eq!(any(&mut names()), Err(InvalidPolicy::TooManyMembers));
    assert_eq!(Policy::new(Method::All, [largest]), Err(InvalidPolicy::TooManyMembers));

    let nest = |inner| Policy::new(Method::All, [inner]);
    let deepest = (1..limits::POLICY_DEPTH).try_fold(policy("a"), |inner, _| nest(inner)).unwrap();
    assert_eq!(policy(&deepest.to_string()), deepest);
    assert_eq!(nest(deepest), Err(InvalidPolicy::TooDeep));

    let longest = policy("a").replace("a", &"x".repeat(limits::POLICY_BYTES)).unwrap();
    assert_eq!(policy(&longest.to_string()), longest);
    let quoted = "-".repeat(limits::POLICY_BYTES - 1);
    assert_eq!(policy("a").replace("a", &quoted), Err(InvalidPolicy::TooLong));
    assert_eq!(any(&mut names().map(|name| name + &quoted)), Err(InvalidPolicy::TooLong));
}

#[test]
fn whatever_is_built_or_changed_equals_its_parsed_text() {
    let (mut rng, mut rebuilt) = (Rng::with_seed(15), 0);
    for _ in 0..2000 {
        let original = policy(&Rule::random(&mut rng).to_string());
        let is_slip =
            |lint: &Lint| matches!(lint, Lint::RepeatedName(_) | Lint::UnreachableCount { .. });
        match rebuild(&original) {
            Ok(same) => {
                assert_eq!(same, original);
                rebuilt += 1;
            }
            Err(error) => assert!(original.lint().iter().any(is_slip), "{original}: {error}"),
        }
        let name = rng.choice(NAMES).unwrap();
        for changed in [original.remove(name), original.replace(name, "new")].into_iter().flatten()
        {
            assert_eq!(policy(&changed.to_string()), changed);
            assert!(!changed.names().any(|listed| listed.eq_ignore_ascii_case(name)));
        }
    }
    assert!(rebuilt > 500, "{rebuilt}");
}
