//! The unmodified engine on real files and sockets.

mod killing;
mod rig;
mod writing;
