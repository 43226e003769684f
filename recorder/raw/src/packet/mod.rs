//! Intel PT packets, as chapter "Intel Processor Trace" of Intel's manual defines them.
//!
//! A PT stream tells only what a decoder that has the code cannot work out. These packets carry the control flow:
//!
//! | Packet | Says |
//! |---|---|
//! | TNT | for each conditional branch, whether it was taken. A return to just after its call may be a taken bit too |
//! | TIP | the target of an indirect branch, or of any other return |
//! | FUP | the address at which something other than a branch happened, such as an interrupt |
//! | TIP.PGE, TIP.PGD | that tracing was enabled or disabled |
//! | PSB to PSBEND, called PSB+ | the whole state, so that decoding can begin here |
//! | OVF | that packets were lost |
//!
//! The reader knows every packet. The writer makes only those that the software engines need.

#[allow(missing_docs, reason = "Intel's manual documents the opcodes under these names")]
pub mod opcode;
mod read;
mod write;

pub use read::{Ip, PSB, Packet, PacketError, PacketReader, find_psb};
pub use write::{Burst, PacketWriter};
