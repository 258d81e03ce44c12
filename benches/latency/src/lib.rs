//! Plots, for this program and for the other benchmarks.

pub mod plot;
