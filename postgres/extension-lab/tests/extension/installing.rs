//! The install script, on a pretended Debian that lacks the server's headers.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

/// Runs the script as if by root, with a package manager that would do what `plan` says.
/// Returns what the script said, and whether it went on to install the package.
fn install_with_plan(plan: &str) -> (String, bool) {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    let installed = path("installed");
    // Like the real one, it fails unless the script keeps other callers away.
    let lock = concat!(env!("CARGO_MANIFEST_DIR"), "/../extension/pg_syncrep.control");
    let apt_get = format!(
        "flock --nonblock '{lock}' true && exit 100\n\
         case $* in *--simulate*) echo '{plan}';; install*) touch '{}';; esac",
        installed.display()
    );
    let pg_config = "case $1 in --version) echo 'PostgreSQL 15.18';; *) echo /nowhere;; esac";
    for (name, script) in [("apt-get", &*apt_get), ("pg_config", pg_config), ("id", "echo 0")] {
        fs::write(path(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }
    let search_path = format!("{}:{}", directory.path().display(), std::env::var("PATH").unwrap());
    let mut install = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../extension/install"));
    let output = install.env("PATH", search_path).output().unwrap();
    (String::from_utf8(output.stderr).unwrap(), installed.exists())
}

#[test]
fn missing_headers_are_installed_unless_that_would_upgrade_and_restart_the_server() {
    let headers = "Inst postgresql-server-dev-15 (15.20 Debian)";
    assert!(install_with_plan(headers).1);

    let (said, has_installed) =
        install_with_plan(&format!("Inst postgresql-15 [15.18] (15.20 Debian)\n{headers}"));
    assert!(!has_installed);
    assert!(said.contains("would upgrade postgresql-15"), "{said}");
}
