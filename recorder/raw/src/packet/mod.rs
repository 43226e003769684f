//! Intel PT packets, as chapter "Intel Processor Trace" of Intel's manual defines them.

mod write;

pub use write::{Burst, PacketWriter};
