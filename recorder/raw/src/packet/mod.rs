//! Intel PT packets, as chapter "Intel Processor Trace" of Intel's manual defines them.

mod read;
mod write;

pub use read::{Ip, PSB, Packet, PacketError, PacketReader, find_psb};
pub use write::{Burst, PacketWriter};
