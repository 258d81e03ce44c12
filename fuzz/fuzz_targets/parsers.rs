//! Whatever the text, the parsers do not panic, and what they accept prints back to itself.

#![no_main]

use std::fmt::{Debug, Display};
use std::str::FromStr;

use syncrep::{Lsn, Policy, Positions, Snapshots, Standby, SynchronousCommit};

fn round_trip<T: FromStr<Err: Display> + Display + Debug + PartialEq>(text: &str) -> Option<T> {
    match text.parse::<T>() {
        Ok(value) => {
            assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value));
            Some(value)
        }
        Err(error) => {
            assert!(!error.to_string().contains(char::is_control));
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    round_trip::<Lsn>(text);
    round_trip::<SynchronousCommit>(text);
    if let Some(policy) = round_trip::<Policy>(text) {
        let standby = |(name, at)| (Standby::new(name), Positions::all(Lsn::new(at)));
        let snapshots: Snapshots =
            [("a", 1), ("A", 2), ("b", 3)].into_iter().map(standby).collect();
        let _ = policy.decide(&snapshots);
    }
});
