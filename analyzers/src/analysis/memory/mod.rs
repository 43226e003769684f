//! What it takes to say who touched some bytes: whose memory they are, what they are called, and which instructions
//! and syscalls reached them.

mod call_sites;
mod overlap;
mod spaces;
mod syscall_buffers;
mod variable_names;
mod variables;

pub(crate) use call_sites::{CallSite, CallSites};
pub(crate) use overlap::{any_operand_overlaps, overlaps};
pub(crate) use spaces::{AddressSpaces, SpaceId, ThreadPoint};
pub(crate) use syscall_buffers::{Buffer, FinishedSyscall, SyscallInstructions, SyscallPairer};
pub(crate) use variables::Variables;
