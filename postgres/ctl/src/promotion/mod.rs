//! Which standby is safe to promote: what `candidate` and the hook for Patroni share.

mod choice;
mod identity;
mod probe;
mod proof;
mod replay;
mod upstream;

pub use self::choice::{Cluster, Fence, KnownPolicy, LostPrimary, Member};
pub use self::probe::{Answer, Log, Origin, Source, ask};
pub use self::upstream::{Relay, Upstreams};
