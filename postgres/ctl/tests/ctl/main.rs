//! The program, as a person or a script would run it.

mod alerts;
mod candidate;
mod check;
mod patroni;
mod status;

use std::process::Command;

use syncrep_lab::{Lab, Server, conninfo, program_under_test};

#[derive(Debug)]
struct Run {
    code: i32,
    stdout: String,
    stderr: String,
}

/// With none of the user's `PG*` variables.
fn ctl(arguments: &[impl AsRef<str>]) -> Run {
    let mut command = Command::new(program_under_test(env!("CARGO_BIN_EXE_syncrepctl")));
    let output = command.env_clear().args(arguments.iter().map(AsRef::as_ref)).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Run {
        code: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

impl Run {
    fn says(&self, code: i32, phrases: &[&str]) -> bool {
        let has = |phrase: &&str| self.stdout.contains(phrase) || self.stderr.contains(phrase);
        self.code == code && phrases.iter().all(has)
    }

    #[track_caller]
    fn assert(&self, code: i32, phrases: &[&str]) {
        assert!(self.says(code, phrases), "expected {code} and {phrases:?}: {self:#?}");
    }
}

/// Runs it until the servers have come to the state that gives this outcome.
#[track_caller]
fn eventually(arguments: &[impl AsRef<str>], code: i32, phrases: &[&str]) -> Run {
    let run = || Some(ctl(arguments)).filter(|run| run.says(code, phrases));
    let run = syncrep_lab::until("it says so", run).unwrap_or_else(|_| ctl(arguments));
    run.assert(code, phrases);
    run
}

fn address(server: &Server) -> String {
    conninfo(server.port, "ctl")
}

fn standby(lab: &Lab, primary: &Server, name: &str) -> Server {
    lab.copy(primary, name).unwrap();
    lab.follow(name, primary.port, &[]).unwrap()
}

#[test]
fn no_mistake_prints_a_password() {
    let port = syncrep_lab::free_port().unwrap();
    let pairs = format!("host=127.0.0.1 port={port} password=hunter2/x");
    let uri = format!("postgres://me:hunter2@127.0.0.1:{port}/db?sslmode=disable");
    for secret in [
        pairs.as_str(),
        &uri,
        "password=hunter2=x",
        "password='hunter2",
        "postgres://me:hunter2@[::1",
    ] {
        let (named, option) = (format!("a={secret}"), format!("--timeout={secret}"));
        for arguments in [
            &[secret][..],
            &["check", secret, secret],
            &["check", "a", "b", secret],
            &["status", secret, &option],
            &["status", &pairs, "--policy", secret],
            &["candidate", "--policy", "a", secret],
            &["candidate", "--policy", &named, "b=x"],
            &["candidate", "--policy", "a", &format!("a={pairs}"), "--no-lead", &named],
            &["candidate", "--policy", "a", &format!("a={pairs}"), "--relay", &pairs],
        ] {
            let run = ctl(arguments);
            assert!(
                run.code != 0 && !format!("{run:?}").contains("hunter2"),
                "{arguments:?}: {run:?}"
            );
        }
    }
    for secret in [&pairs, &uri] {
        for (run, code) in [
            (ctl(&["status", secret]), 1),
            (ctl(&["candidate", "--policy", "a", &format!("a={secret}")]), 3),
        ] {
            run.assert(code, &["Connection refused"]);
            assert!(!run.stderr.contains("hunter2"), "{run:?}");
        }
    }
}

#[test]
fn a_password_that_strays_into_another_option_is_not_printed() {
    let port = syncrep_lab::free_port().unwrap();
    let server = format!("127.0.0.1:{port}/db");
    for secret in [
        format!("postgresql+psycopg://me:hunter2@{server}?sslmode=disable"),
        format!("\"postgres://me:hunter2@{server}?sslmode=disable\""),
        format!("postgres://127.0.0.1:hunter2/x@{server}"),
        format!("postgres://127.0.0.1:{port}/hunter2@{server}"),
        format!("postgres://me:x@hunter2@{server}"),
        format!("postgres://{server}?password=x&hunter2=y"),
        format!("host=127.0.0.1 port={port} user= password=hunter2"),
        format!("host=127.0.0.1 port={port};password=hunter2"),
        format!("host=127.0.0.1 port={port} password=x hunter2=y"),
        format!("me:hunter2@{server}"),
    ] {
        let named = format!("a={secret}");
        for arguments in
            [&["check", &secret][..], &["status", &secret], &["candidate", "--policy", "a", &named]]
        {
            let run = ctl(arguments);
            assert!(run.code == 2 && !run.stderr.contains("hunter2"), "{arguments:?}: {run:?}");
        }
    }
}

#[test]
fn wrong_usage_exits_with_2_and_names_the_cause() {
    for (arguments, cause) in [
        (&[][..], "Usage"),
        (&["check", "ANY 2 (a,"], "bad policy"),
        (&["check", ""], "is empty"),
        (&["check", "--policy-file", "/no/such/policy"], "No such file"),
        (&["check", "policy.txt"], "--policy-file"),
        (&["check", "\"ANY 1 (a, b)\""], "not round a list or a policy"),
        (&["candidate", "--policy", "a", "a=port=1", "--primary", "a,b"], "one name"),
        (&["check", "synchronous_standby_names = 'pg_syncrep'"], "give syncrep.policy"),
        (&["status", "port=x"], "port is not a number"),
        (&["status", "hots=a"], "\"hots\""),
        (&["status", "port=1", "--json", "--prometheus"], "cannot be used with"),
        (&["status", "port=1", "--timeout", "nan"], "number of seconds"),
        (&["candidate", "a=port=1"], "--policy"),
        (&["candidate", "--policy", "a", "ANY 1 (b)", "a=port=1"], "--policy before each"),
        (&["candidate", "--policy", "a", "a=port=1", "A=port=2"], "given twice"),
        (&["candidate", "--policy", "a", "a=port=1", "--no-lead", "b"], "not among"),
        (&["candidate", "--policy", "a", "a="], "is empty"),
    ] {
        let run = ctl(arguments);
        run.assert(2, &[cause]);
        assert_eq!(run.stdout, "");
    }
    ctl(&["--help"]).assert(0, &["Exit codes"]);
}

#[test]
fn the_timeout_bounds_a_file_that_never_opens() {
    let directory = tempfile::tempdir().unwrap();
    let pipe = directory.path().join("pipe");
    syncrep_lab::output(Command::new("mkfifo").arg(&pipe)).unwrap();
    ctl(&["check", "--policy-file", pipe.to_str().unwrap(), "--timeout", "0.1"])
        .assert(1, &["could not finish"]);
}
