//! Code that bpftrace, perf or another tool has put a uprobe on.
//!
//! The kernel replaces the first byte of a probed instruction with `int3`. When a thread gets there, the kernel runs
//! the probe and then the original instruction, and the program sees no signal. Newer kernels go on to replace a
//! probed five-byte `nop` with a call to a trampoline of their own.
//!
//! The trace shows the original instruction, which the module's file still has. The thread is stepped over the probe
//! at its own address, so that the probe fires as it would natively.

use ptrec_raw::Address;

use crate::engines::software::shared::instruction::{ControlTransfer, Decoded, Probe};

const INT3: u8 = 0xcc;
const LONG_NOP: [u8; 5] = [0x0f, 0x1f, 0x44, 0x00, 0x00];

/// The name under which `/proc/PID/maps` lists the trampolines that probed `nop`s call.
pub const TRAMPOLINE: &[u8] = b"[uprobes-trampoline]";

/// The instruction beneath what may be a probe, given the bytes from its address on in memory and in the file.
pub fn beneath(
    found: &Decoded,
    in_memory: &[u8],
    in_file: &[u8],
    is_trampoline: impl FnOnce(Address) -> bool,
) -> Option<Decoded> {
    let probe = match found.transfer {
        ControlTransfer::Trap if found.bytes() == [INT3] && *in_file.first()? != INT3 => Probe::Breakpoint,
        ControlTransfer::Call(target) if in_file.starts_with(&LONG_NOP) && is_trampoline(target) => {
            Probe::Call
        }
        _ => return None,
    };
    let mut original = Decoded::new(found.address(), in_file)?;
    let rest_is_unchanged = original.bytes().iter().zip(in_memory).skip(1).all(|(old, new)| old == new);
    original.probe = Some(probe);
    (probe == Probe::Call || rest_is_unchanged).then_some(original)
}
