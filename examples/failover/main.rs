//! A replicated log that survives the death of its primary: four processes on loopback, with real
//! files. docs/failover.md walks through it.
//!
//! ```text
//! cargo run --release --all-features --example failover
//! ```
//!
//! `server.rs` is all that a host writes to be a node. `shell.rs` is how clients talk to it, and
//! `story.rs` starts four of them, kills one, and checks what is left.

mod server;
mod shell;
mod story;

use std::path::Path;
use std::process::ExitCode;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [] => story::tell().await,
        [node, name, cluster] if node == "--node" => {
            shell::run(&name.to_string_lossy(), Path::new(cluster)).await
        }
        _ => Err("this example takes no arguments".into()),
    };
    if let Err(error) = &outcome {
        eprintln!("failover: {error}");
    }
    ExitCode::from(u8::from(outcome.is_err()))
}
