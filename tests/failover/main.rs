//! Each part of failover by itself. `tests/simulation/` has them all together, under faults.

mod decision;
mod driver;
mod formats;
mod history;
mod machine;
#[path = "../support/memory.rs"]
mod memory;
mod receiver;
mod record;
#[path = "../support/reference.rs"]
mod reference;
mod sender;
#[path = "../support/mod.rs"]
mod support;
