//! The unmodified engine on real files and sockets.

mod cluster;
mod killing;
mod ownership;
mod rig;
mod writing;
