//! The array of WalSnd slots, and the record of who is in them.

mod registry;
mod roster;
mod slot;

pub use self::registry::RegisterError;
pub(crate) use self::registry::Registry;
pub use self::roster::PolicyVersion;
pub(crate) use self::roster::{Installed, Roster};
pub(crate) use self::slot::WalSndArray;
