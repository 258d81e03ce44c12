//! The example's WAL server, on real sockets that close, flap and freeze.
//!
//! Unless a test is about the timeout, there is none. So a commit that waited for one would hang.

#[allow(dead_code)]
#[path = "../../../examples/wal_server.rs"]
mod example;

mod disks;
mod rig;
mod sockets;

#[test]
fn the_manual_quotes_the_whole_example_which_is_under_100_lines() {
    let example = include_str!("../../../examples/wal_server.rs");
    assert!(example.lines().count() < 100);
    assert!(
        include_str!("../../../docs/integration.md").contains(&format!("```rust\n{example}```"))
    );
}
