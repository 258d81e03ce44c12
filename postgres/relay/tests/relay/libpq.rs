//! Connection settings and certificates, with a real primary above and real clients below.

use std::fs;
use std::process::Command;

use syncrep_lab::{Lab, Server, Signal, conninfo, free_port, output};

use crate::script::{LOG, Rig};
use crate::{NEEDS_OPERATOR, bare_relay, lab, until_logged};

/// Makes `NAME.crt` and `NAME.key` as PostgreSQL's manual does: with a Common Name, and no other.
/// Without `signing` it is its own root. Otherwise it has no extensions, as in X.509 version 1.
fn certificate(lab: &Lab, name: &str, common_name: &str, signing: Option<&str>) {
    let openssl = |arguments: String| {
        output(Command::new("openssl").current_dir(lab.path("")).args(arguments.split(' ')))
            .unwrap();
    };
    let request =
        format!("req -new -nodes -newkey rsa:2048 -keyout {name}.key -subj /CN={common_name}");
    match signing {
        None => openssl(format!("{request} -x509 -out {name}.crt")),
        Some(options) => {
            openssl(format!("{request} -out {name}.csr"));
            openssl(format!(
                "x509 -req -in {name}.csr -CA root.crt -CAkey root.key -CAcreateserial -out {name}.crt {options}"
            ));
        }
    }
    lab.give_to_postgres(format!("{name}.key")).unwrap();
}

/// A primary whose replication connections go by `rule`, with the password `up`.
fn primary(lab: &Lab, rule: &str, settings: &[&str]) -> Server {
    let mut primary = lab.primary("primary", 1).unwrap();
    // Only PostgreSQL 16 and later can be told how often to iterate.
    let costly =
        "SELECT set_config(name, '600000', false) FROM pg_settings WHERE name = 'scram_iterations'";
    lab.sql(&primary, &format!("{costly}; ALTER ROLE postgres PASSWORD 'up'")).unwrap();
    primary.process.stop(Signal::INT).unwrap();
    fs::write(
        lab.path("primary/pg_hba.conf"),
        format!("host all all 127.0.0.1/32 trust\n{rule}\n"),
    )
    .unwrap();
    lab.start("primary", primary.port, settings).unwrap()
}

/// Starts a relay, and returns its log once it streams, has been turned away, or has exited.
fn attempt(lab: &Lab, upstream: &str, variables: &[(&str, &str)]) -> String {
    let mut command = bare_relay(lab, upstream);
    let mut relay = lab.spawn("relay", command.envs(variables.iter().copied())).unwrap();
    crate::until("the relay has tried", || {
        relay.log().contains("streaming from the upstream")
            || relay.child.try_wait().unwrap().is_some()
    });
    relay.log()
}

#[track_caller]
fn assert_streams(log: String) {
    assert!(log.contains("INFO streaming from the upstream"), "{log}");
}

#[track_caller]
fn assert_refused(log: String, complaint: &str) {
    assert!(log.contains(complaint) && !log.contains("INFO streaming"), "{log}");
}

#[test]
fn protection_that_is_asked_for_is_had_or_the_connection_is_refused() {
    let lab = lab();
    certificate(&lab, "server", "localhost", None);
    certificate(&lab, "other", "localhost", None);
    let tls = [
        "ssl=on",
        "ssl_cert_file=../server.crt",
        "ssl_key_file=../server.key",
        "ssl_max_protocol_version=TLSv1.2",
    ];
    let primary = primary(&lab, "host replication all 127.0.0.1/32 password", &tls);
    let upstream = conninfo(primary.port, "relay") + " password=up";
    let with = |extra: &str| attempt(&lab, &format!("{upstream} {extra}"), &[]);

    assert_streams(with(
        "host=localhost hostaddr=127.0.0.1 sslmode=verify-full sslrootcert=server.crt",
    ));
    assert_refused(with("sslmode=verify-full sslrootcert=server.crt"), "does not match host name");
    assert_refused(
        with("host=localhost hostaddr=127.0.0.1 sslrootcert=system"),
        "certificate verify failed",
    );
    assert_refused(with("channel_binding=require"), "channel binding required");
    assert_refused(with("target_session_attrs=standby"), "not in hot standby mode");
    let under = |variable, value| {
        attempt(&lab, &format!("{upstream} sslmode=require"), &[(variable, value)])
    };
    assert_refused(under("PGREQUIREAUTH", "scram-sha-256"), "requested a cleartext password");
    assert_refused(under("PGSSLMINPROTOCOLVERSION", "TLSv1.3"), "protocol version");

    fs::create_dir(lab.path(".postgresql")).unwrap();
    fs::copy(lab.path("other.crt"), lab.path(".postgresql/root.crt")).unwrap();
    assert_refused(with("sslmode=require"), "certificate verify failed");
    assert_streams(with("sslmode=prefer"));
}

#[test]
fn passwords_services_and_hosts_are_found_where_libpq_looks() {
    let lab = lab();
    let primary = primary(&lab, "host replication all 127.0.0.1/32 scram-sha-256", &[]);
    let (port, nobody) = (primary.port, free_port().unwrap());
    assert_refused(attempt(&lab, &conninfo(port, "relay"), &[]), "no password supplied");

    fs::write(lab.path(".pgpass"), format!("127.0.0.1:{port}:replication:postgres:up\n")).unwrap();
    fs::set_permissions(lab.path(".pgpass"), std::os::unix::fs::PermissionsExt::from_mode(0o600))
        .unwrap();
    assert_streams(attempt(
        &lab,
        &format!("postgres://postgres@127.0.0.1:{nobody},127.0.0.1:{port}"),
        &[],
    ));
    assert_streams(attempt(&lab, &(conninfo(port, "relay") + " dbname=postgres"), &[]));
    fs::rename(lab.path(".pgpass"), lab.path("secrets")).unwrap();
    let service = format!("[main]\nhost=127.0.0.1\nport={port}\nuser=postgres\npassfile=secrets\n");
    fs::write(lab.path(".pg_service.conf"), service).unwrap();
    assert_streams(attempt(&lab, "service=main", &[]));

    for (settings, complaint) in [
        ("service=missing", "not found"),
        ("sslmode=strong", "invalid sslmode"),
        ("gssencmode=require", "gssencmode"),
        ("hots=x", "hots"),
    ] {
        let upstream = format!("{} {settings}", conninfo(port, "relay"));
        let refused = bare_relay(&lab, &upstream).output().unwrap();
        assert!(String::from_utf8_lossy(&refused.stderr).contains(complaint), "{settings}");
        assert_eq!(refused.status.code(), NEEDS_OPERATOR, "{settings}");
    }
}

#[test]
fn certificates_made_as_the_manual_says_work_on_both_sides_and_can_be_replaced() {
    let lab = lab();
    certificate(&lab, "root", "root", None);
    certificate(&lab, "server", "localhost", Some("-sha256"));
    certificate(&lab, "pss", "localhost", Some("-sha384 -sigopt rsa_padding_mode:pss"));
    certificate(&lab, "client", "postgres", Some("-sha256"));
    // libpq wants a key to belong to whoever uses it.
    fs::copy(lab.path("client.key"), lab.path("own.key")).unwrap();
    let tls = [
        "ssl=on",
        "ssl_cert_file=../server.crt",
        "ssl_key_file=../server.key",
        "ssl_ca_file=../root.crt",
    ];
    let primary = primary(&lab, "hostssl replication all 127.0.0.1/32 cert", &tls);
    let verified = |port| {
        conninfo(port, "x")
            + " host=localhost hostaddr=127.0.0.1 sslmode=verify-full sslrootcert=root.crt"
    };

    let install = |name: &str, password: &str| {
        for kind in ["crt", "key"] {
            fs::copy(lab.path(format!("{name}.{kind}")), lab.path(format!("relay.{kind}")))
                .unwrap();
        }
        crate::write_password(&lab, password);
    };
    install("server", "\u{feff}down stream \r\n\r\n");
    let options = [
        "--policy",
        "a",
        "--password-file",
        "password",
        "--tls-cert",
        "relay.crt",
        "--tls-key",
        "relay.key",
    ];
    let upstream = verified(primary.port) + " sslcert=client.crt sslkey=own.key";
    let mut relay = lab.relay(&upstream, free_port().unwrap(), &options).unwrap();
    // Records of every size must come out of OpenSSL's buffer with nothing more to push them.
    for rows in [1, 300, 5000, 40_000] {
        lab.sql(&primary, &format!("CREATE TABLE t{rows} AS SELECT generate_series(1, {rows})"))
            .unwrap();
        let end = lab
            .sql(&primary, "SELECT pg_current_wal_flush_lsn()")
            .unwrap()
            .parse::<syncrep::Lsn>()
            .unwrap();
        crate::until("the relay has the WAL", || {
            let json = [
                "status",
                "--json",
                "--relay",
                &(verified(relay.port) + " password='down stream'"),
            ];
            let report: serde_json::Value =
                serde_json::from_str(&output(lab.relay_command().args(json)).unwrap()).unwrap();
            report["wal_end"].as_str().unwrap().parse::<syncrep::Lsn>().unwrap() >= end
        });
    }

    let target = verified(relay.port);
    let psql = |extra: &str| {
        let target = format!("{target} replication=true {extra}");
        output(lab.program("psql").args(["-XAtw", "-d", &target, "-c", "SHOW wal_segment_size"]))
            .map_err(|error| error.to_string())
    };
    assert!(psql("password=wrong").unwrap_err().contains("password authentication failed"));
    assert_eq!(psql("password='down stream' channel_binding=require").unwrap(), "1MB");
    assert_eq!(psql("password='down stream' sslmode=disable").unwrap(), "1MB");

    install("pss", "nächstes");
    relay.process.signal(Signal::HUP).unwrap();
    until_logged(&relay, "files were read again");
    assert!(psql("password='down stream'").is_err());
    assert_eq!(psql("password=nächstes channel_binding=require").unwrap(), "1MB");
    let direct =
        format!("{target} password=nächstes sslnegotiation=direct channel_binding=require");
    assert!(
        output(lab.relay_command().args(["status", "--relay", &direct]))
            .unwrap()
            .starts_with("policy")
    );

    fs::copy(lab.path("client.key"), lab.path("relay.key")).unwrap();
    relay.process.signal(Signal::HUP).unwrap();
    until_logged(&relay, "is not the key of");
    assert_eq!(psql("password=nächstes").unwrap(), "1MB");
}

#[test]
fn a_password_file_has_one_line() {
    let lab = lab();
    crate::write_password(&lab, "one\ntwo\n");
    let mut rig = Rig::with(lab, LOG, &["--policy", "a"]);
    assert_eq!(rig.restart(LOG, &["--policy", "a", "--password-file", "password"]), None);
    until_logged(&rig.relay, "more than one line");
}

#[test]
fn a_standby_that_refuses_the_login_does_not_hide_the_primary() {
    let lab = lab();
    let primary = lab.primary("primary", 1).unwrap();
    lab.copy(&primary, "standby").unwrap();
    fs::write(lab.path("standby/pg_hba.conf"), "host all all 127.0.0.1/32 trust").unwrap();
    let standby = lab.follow("standby", primary.port, &[]).unwrap();
    assert_streams(attempt(
        &lab,
        &syncrep_lab::conninfo_of_primary(&[standby.port, primary.port], "relay"),
        &[],
    ));
}
