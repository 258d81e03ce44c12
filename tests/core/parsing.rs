//! Text that users type: policies, positions and `synchronous_commit`.

use support::policy;
use syncrep::{Level, Lsn, ParsePolicyError, Policy, SynchronousCommit, limits};

fn error(text: &str) -> ParsePolicyError {
    text.parse::<Policy>().expect_err(text)
}

#[test]
fn policies_print_in_one_form() {
    for (text, printed) in [
        ("", ""),
        ("a,B", "FIRST 1 (a, B)"),
        ("02(a,007)", "FIRST 2 (a, 007)"),
        (
            r#"any 1("a","any","pg-1","","x""y","*"," a","1a")"#,
            r#"ANY 1 (a, "any", "pg-1", "", "x""y", *, " a", "1a")"#,
        ),
        ("all(all,first 1(a),All (b))", "ALL (all, FIRST 1 (a), ALL (b))"),
        ("2 (a, ANY 1 (b))", "FIRST 2 (a, ANY 1 (b))"),
    ] {
        assert_eq!(policy(text).to_string(), printed);
        assert_eq!(policy(text), policy(printed));
    }
    assert_eq!(format!("{:?}", policy("a")), r#"Policy("FIRST 1 (a)")"#);
    assert_ne!(policy("ANY 1 (a)"), policy("FIRST 1 (a)"));
    assert!(policy("").is_empty() && Policy::empty().is_empty() && !policy("a").is_empty());
}

#[test]
fn a_quoted_name_stays_one_member() {
    let name = r#"a"), ANY 1 (b"#;
    let policy = policy(&format!("ANY 1 ({})", Policy::quote(name)));
    assert!(policy.decide(&support::snapshots(&[(name, 1)])).is_some());
    assert!(policy.decide(&support::snapshots(&[("a", 1), ("b", 1)])).is_none());
}

#[test]
fn postgres_cannot_read_our_extensions() {
    for text in ["ALL (a)", "ANY 1 (ANY 1 (a))", "\"a\0\""] {
        assert!(!policy(text).is_postgres_compatible(), "{text:?}");
    }
}

#[test]
fn errors_give_the_place_and_what_was_expected() {
    for (text, offset, expected) in [
        ("a b", 2, "\",\" or the end"),
        ("ANY 1 (a) b", 10, "the end"),
        ("ANY 1 a", 6, "\"(\""),
        ("ANY x (a)", 4, "a count"),
        ("ANY 1 (é,)", 10, "a standby name"),
        ("ANY 1 (a", 8, "\",\" or \")\""),
    ] {
        let error = error(text);
        assert_eq!(error.offset(), offset, "{text}");
        assert_eq!((error.expected(), error.hint()), (Some(expected), None), "{text}");
    }
    assert_eq!(error("é,").to_string(), "expected a standby name at character 3, found the end");
    assert!(error("a\x1b[2J").to_string().contains(r#""\u{1b}""#));
    assert!(error(&format!("a {}", "b".repeat(9999))).to_string().len() < 120);
}

#[test]
fn the_usual_slips_get_a_hint() {
    for (text, hint) in [
        ("pg-1", "double quotes if it has punctuation"),
        ("ANY 1 (10.0.0.1)", "double quotes if it has punctuation"),
        ("1a", "starts with a digit"),
        ("first-node", "double quotes if it has punctuation"),
        ("any", "keywords"),
        ("a, any", "keywords"),
        ("ANY 1 (first, b)", "keywords"),
        ("'ANY 1 (a)'", "postgresql.conf"),
        ("ANY 1 ('a')", "not single ones"),
        ("a;b", "semicolon"),
        ("ANY 1 (a);", "semicolon"),
        ("ANY 1 (“pg-1”)", "typographic"),
        ("‘ANY 1 (a)’", "typographic"),
        ("a “b”", "typographic"),
        ("\u{feff}ANY 1 (a)", "invisible"),
        ("ANY\u{a0}1 (a)", "invisible"),
        ("synchronous_standby_names = 'a'", "value alone"),
        ("a # the near one", "comment"),
        ("a#b", "double quotes if it has punctuation"),
        ("\"a", "never closed"),
        (" ", "empty policy"),
        ("ANY (a, b)", "how many"),
        ("a, ANY 1 (b)", "parentheses of another"),
        ("ANY 1 (2 (a, b))", "needs its keyword"),
        ("node*", "not a pattern"),
        ("*node", "not a pattern"),
    ] {
        let error = error(text);
        assert!(error.hint().is_some_and(|given| given.contains(hint)), "{text:?}: {error}");
        assert!(error.to_string().contains(hint));
    }
    for text in ["a *", "\"“\" b", "\"\u{a0}\" b", "a b “"] {
        assert_eq!(error(text).hint(), None, "{text:?}");
    }
}

#[test]
fn the_wildcard_is_refused_with_either_extension() {
    for (text, offset) in [("ALL (*)", 5), ("ANY 1 (\"*\", ANY 1 (a), *)", 7)] {
        let error = error(text);
        assert_eq!(error.offset(), offset);
        assert!(error.to_string().contains("name the standbys"));
    }
}

#[test]
fn each_limit_holds_exactly_and_is_named() {
    let long = |bytes: usize| "n".repeat(bytes);
    let wide = |members: usize| format!("ANY 1 (ALL ({}))", vec!["n"; members - 1].join(","));
    let deep = |depth: usize| format!("{}a{}", "ALL (".repeat(depth), ")".repeat(depth));
    let counted = |count: usize| format!("ANY {count} (a)");
    let cases: [(&dyn Fn(usize) -> String, _, _); 4] = [
        (&long, limits::POLICY_BYTES, "bytes"),
        (&wide, limits::POLICY_MEMBERS, "members"),
        (&deep, limits::POLICY_DEPTH, "levels of nesting"),
        (&counted, limits::POLICY_COUNT, "is not between"),
    ];
    for (text, limit, cause) in cases {
        assert!(text(limit).parse::<Policy>().is_ok(), "{cause}");
        for size in [limit + 1, limit * 10] {
            let error = text(size).parse::<Policy>().map(drop).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
            assert!(error.to_string().contains(&limit.to_string()), "{error}");
        }
    }
    assert_eq!(error(&long(limits::POLICY_BYTES + 1)).offset(), limits::POLICY_BYTES);
}

#[test]
fn a_policy_at_the_size_limit_still_prints_back() {
    for (before, after) in [("a,", ""), ("2(a,", ")"), ("1(ALL(a),", ")"), ("ANY 1(a,", ")")] {
        let name = "n".repeat(limits::POLICY_BYTES - before.len() - after.len());
        let policy = policy(&format!("{before}{name}{after}"));
        assert!(policy.to_string().parse() == Ok(policy), "{before}");
    }
}

#[test]
fn positions_read_and_print_as_in_postgres() {
    for (text, offset) in [("0/0", 0), ("16/B374D848", 0x16_B374_D848), ("FFFFFFFF/FFFFFFFF", !0)] {
        assert_eq!(text.parse(), Ok(Lsn::new(offset)));
        assert_eq!(Lsn::new(offset).to_string(), text);
    }
    assert_eq!(" 00000001/0a\r\n".parse(), Ok(Lsn::new(0x1_0000_000A)));
    for text in ["", "1", "/1", "1/", "+1/1", "1/-1", "1/1/1", "100000000/0", "0x1/1", "é/1"] {
        assert!(text.parse::<Lsn>().unwrap_err().to_string().contains("16/B374D848"), "{text}");
    }
}

#[test]
fn arithmetic_on_positions_never_wraps() {
    assert_eq!(Lsn::new(1).checked_add(u64::MAX - 1), Some(Lsn::MAX));
    assert_eq!(Lsn::MAX.checked_add(1), None);
    assert_eq!(Lsn::MAX.bytes_since(Lsn::ZERO), Some(u64::MAX));
    assert_eq!(Lsn::ZERO.bytes_since(Lsn::new(1)), None);
}

#[test]
fn synchronous_commit_has_all_its_spellings() {
    for (spellings, level) in [
        ("off false No 0", None),
        ("local LOCAL", None),
        ("remote_write", Some(Level::Write)),
        ("on TRUE yes 1", Some(Level::Flush)),
        ("Remote_Apply", Some(Level::Apply)),
    ] {
        let canonical = spellings.split(' ').next().unwrap().to_lowercase();
        for text in spellings.split(' ') {
            let value: SynchronousCommit = text.parse().unwrap();
            assert_eq!((value.level(), value.to_string()), (level, canonical.clone()));
        }
    }
    for text in ["", "t", "2", "remote_flush"] {
        assert!(
            text.parse::<SynchronousCommit>().unwrap_err().to_string().contains("remote_apply")
        );
    }
}
