//! Waits, threads and memory, with an allocator that counts. The sanitizers run these too.

mod hosted;
mod memory;
mod overload;
mod sealed;
mod stress;
mod waits;

#[global_allocator]
static ALLOCATOR: support::counting::Counting = support::counting::Counting;
