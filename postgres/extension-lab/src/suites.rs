//! PostgreSQL's own regression and isolation suites, on a primary whose commits wait for a real standby.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pg_syncrep_lab::{configuration, initialise};
use syncrep_lab::{Lab, free_port, output};

/// `source` is PostgreSQL's source tree, of the server's own version.
pub fn run(lab: &Lab, source: &Path) -> Result<()> {
    let pg_config = |option| output(Command::new(lab.programs().join("pg_config")).arg(option));
    let source = std::path::absolute(source)?;
    let version = pg_config("--version")?.split(' ').nth(1).unwrap_or_default().to_owned();
    let configure = std::fs::read_to_string(source.join("configure"))
        .context("it is not PostgreSQL's source")?;
    ensure!(
        configure.contains(&format!("PACKAGE_VERSION='{version}'")),
        "this needs the source of {version}"
    );
    for suite in ["regress", "isolation"] {
        output(
            lab.program("/bin/cp").arg("-R").arg(source.join("src/test").join(suite)).arg(suite),
        )?;
    }
    // The tests load these. The two from contrib are not needed from version 18.
    std::fs::write(lab.path("xlocale.h"), "")?;
    for file in ["src/test/regress/regress.c", "contrib/spi/autoinc.c", "contrib/spi/refint.c"] {
        let module =
            lab.path("regress").join(Path::new(file).file_name().context("it has a name")?);
        let mut compile = Command::new("cc");
        compile.args(["-shared", "-fPIC", "-w", "-D_GNU_SOURCE", "-DREFINT_VERBOSE"]);
        for headers in [
            pg_config("--includedir-server")?.into(),
            pg_config("--includedir")?.into(),
            lab.path(""),
        ] {
            compile.arg("-I").arg(headers);
        }
        output(compile.arg(source.join(file)).arg("-o").arg(module.with_extension("so")))?;
    }

    let lines =
        configuration("a") + "max_prepared_transactions = 10\nwal_keep_size = 2GB\nfsync = off";
    initialise(lab, "primary", 16, &lines)?;
    let primary = lab.start("primary", free_port()?, &[])?;
    lab.copy(&primary, "a")?;
    let _standby = lab.follow("a", primary.port, &[])?;
    lab.until_true(&primary, "SELECT count(*) = 1 FROM pg_stat_replication")?;

    let drivers =
        Path::new(&pg_config("--pgxs")?).ancestors().nth(2).context("no pgxs")?.join("test");
    for (suite, driver, schedule) in [
        ("regress", "pg_regress", "parallel_schedule"),
        ("isolation", "pg_isolation_regress", "isolation_schedule"),
    ] {
        let mut command = lab.program(&drivers.join(suite).join(driver).to_string_lossy());
        command.current_dir(lab.path(suite)).env("PATH", "/usr/bin:/bin");
        command.args(["--host=127.0.0.1", "--user=postgres", "--dlpath=.", "--schedule", schedule]);
        command.arg(format!("--port={}", primary.port)).arg("--bindir").arg(lab.programs());
        let report = command.output()?;
        let text = String::from_utf8_lossy(&report.stdout);
        let differences = std::fs::read_to_string(lab.path(suite).join("regression.diffs"));
        ensure!(report.status.success(), "{text}{}", differences.unwrap_or_default());
        let summary = text.lines().find(|line| line.contains("tests passed")).unwrap_or_default();
        println!("{suite}: {}", summary.trim_matches(['#', ' ']));
    }
    Ok(())
}
