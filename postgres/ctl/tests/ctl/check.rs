//! `check`, without a server.

use crate::ctl;

#[test]
fn it_says_which_losses_a_policy_survives() {
    let says = |policy, lines: &[&str]| {
        let run = ctl(&["check", policy]);
        assert_eq!((run.code, Vec::from_iter(run.stdout.lines().skip(1))), (0, lines.to_vec()));
    };
    says(
        "ANY 2 (a, b, c, d)",
        &[
            "committing survives the loss of any 2 standbys",
            "  commits stop with the loss of 3 standbys such as a, b, c",
            "a safe promotion survives the loss of any 1 standby",
            "  no promotion is safe after the loss of 2 standbys such as a, b",
        ],
    );
    says(
        "FIRST 2 (a1, a2, b1)",
        &[
            "committing survives the loss of any 1 standby, or of zone b",
            "  commits stop with the loss of zone a",
            "a safe promotion survives the loss of any 1 standby, or of zone b",
            "  no promotion is safe after the loss of zone a",
        ],
    );
    says(
        "ALL (ANY 1 (north, south), far)",
        &[
            "committing may not survive the loss of even 1 standby",
            "  commits stop with the loss of the group (north, south), or of 1 standby such as far",
            "a safe promotion survives the loss of any 1 standby, or of the group (north, south)",
            "  no promotion is safe after the loss of 2 standbys such as far, north",
            "synchronous_standby_names cannot express it: use pg_syncrep or syncrep-relay",
        ],
    );
    says(
        "ANY 2 (*)",
        &[
            "commits need 2 standbys to be left",
            "a safe promotion survives the loss of any 1 standby",
        ],
    );
    ctl(&["check", "ANY 2 (a, A)"])
        .assert(3, &["can never be met", "warning: \"A\" is listed twice"]);
    assert!(!ctl(&["check", "ANY 1 (\"\x1b[2J1\", b)"]).stdout.contains('\x1b'));
}

#[test]
fn the_example_in_the_manual_is_what_it_prints() {
    let manual = include_str!("../../../docs/syncrepctl.md");
    let example = manual.split("$ syncrepctl check '").nth(1).unwrap().split("```").next().unwrap();
    let (policy, printed) = example.split_once("'\n").unwrap();
    assert_eq!(ctl(&["check", policy]).stdout, printed);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let (directory, clean) = (tempfile::tempdir().unwrap(), ctl(&["check", "ANY 2 (a, b, c)"]));
    let check = |bytes: &[u8]| {
        let path = directory.path().join("x=1.conf");
        std::fs::write(&path, bytes).unwrap();
        ctl(&["check", "--policy-file", path.to_str().unwrap()])
    };
    let pasted = "synchronous_standby_names = 'ANY 2 (a, b, c)'\t# standby servers\n";
    for text in ["\u{feff}# two of three\r\nANY 2 (a, b,\r\n  c)\r\n", pasted] {
        assert_eq!(check(text.as_bytes()).stdout, clean.stdout);
    }
    assert_eq!(ctl(&["check", pasted]).stdout, clean.stdout);
    let with_others = "synchronous_commit = on\nsynchronous_standby_names = '\"pg_syncrep\"'\n\
                       syncrep.non_voting = archiver\nsyncrep.policy = 'ANY 2 (a, b, c)'";
    assert_eq!(ctl(&["check", with_others]).stdout, clean.stdout);
    check(b"\xff\xfea\0").assert(2, &["save it as UTF-8"]);
}

#[test]
fn the_largest_policies_are_answered() {
    let names =
        |range: std::ops::Range<u32>| Vec::from_iter(range.map(|n| format!("s{n}"))).join(",");
    let groups = Vec::from_iter((0..1000).map(|n| format!("ANY 2 ({})", names(n..n + 3))));
    ctl(&["check", "--timeout=600", &format!("ANY 500 ({})", groups.join(","))])
        .assert(0, &["a safe promotion survives"]);
    ctl(&["check", &format!("ANY 2000 ({})", names(0..4096))])
        .assert(0, &["any 2096 standbys", "any 1999 standbys"]);
}
