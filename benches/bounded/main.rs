//! Whether a replica stays the same size however much is written, and what seeding a large base
//! costs. Each node is a process, so that its memory can be told apart. It needs Linux. See
//! docs/performance.md.

mod image;
mod node;
mod seeding;
mod trimming;

use syncrep_soak::{Cluster, Result};

#[tokio::main]
async fn main() -> Result<()> {
    if let Some((cluster, name)) = Cluster::of_this_node() {
        return node::run(cluster, &name).await;
    }
    let is_wanted = |part: &str| {
        let mut wanted = std::env::args().skip(1).filter(|it| !it.starts_with('-')).peekable();
        wanted.peek().is_none() || wanted.any(|it| it == part)
    };
    // On a real disk, which the system's temporary directory need not be.
    let directory = || tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"));
    if is_wanted("trimming") {
        trimming::measure(directory()?.path()).await?;
    }
    if is_wanted("seeding") {
        seeding::measure(directory()?.path()).await?;
    }
    Ok(())
}
