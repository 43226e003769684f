//! Lets our own few syscalls through a program's seccomp filter.
//!
//! Translated code calls `futex`, and the supervisor makes threads map memory. A filter might kill the program for
//! that, and cannot be removed once it is installed. So the program is made to install an amended copy, which begins by
//! allowing those syscalls if their sixth argument is a random number that only we pass.

use libc::{BPF_ABS, BPF_IMM, BPF_JEQ, BPF_JMP, BPF_LD, BPF_MAXINSNS, BPF_RET, BPF_W, SECCOMP_RET_ALLOW};
use ptrec_raw::Address;

use super::runtime::ThreadMemory;
use crate::linux::{Injector, Memory};

const OURS: [i64; 9] = [
    libc::SYS_futex,
    libc::SYS_shmat,
    libc::SYS_madvise,
    libc::SYS_munmap,
    libc::SYS_rt_sigaction,
    libc::SYS_mlock2,
    libc::SYS_mlockall,
    libc::SYS_munlock,
    libc::SYS_munlockall,
];
// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const SIXTH_ARGUMENT: u32 = 56;
/// A `struct sock_fprog` is the number of instructions, and then their address at this offset.
const FILTER_POINTER: u64 = 8;
const FPROG_BYTES: u64 = 16;
const INSTRUCTION_BYTES: usize = 8;

/// Copies the `sock_fprog` at `original` into a stopped thread's memory, behind a test for our calls. Returns the
/// copy's address. `None` leaves the filter for the kernel to refuse.
pub fn amend(thread_memory: &ThreadMemory, memory: &Memory, original: Address) -> Option<Address> {
    let count = usize::from(u16::from_le_bytes(memory.read_array(original).ok()?));
    let mut filter = vec![0; count * INSTRUCTION_BYTES];
    memory.read(Address(memory.read_word(original.plus(FILTER_POINTER)).ok()?), &mut filter).ok()?;
    let prefix = prefix();
    let total = Some(prefix.len() + count).filter(|&total| count > 0 && total <= BPF_MAXINSNS as usize)?;
    let start = thread_memory.scratch_address();
    let instructions = start.plus(FPROG_BYTES);
    let copy = [&(total as u64).to_le_bytes(), &instructions.0.to_le_bytes(), prefix.as_flattened(), &filter]
        .concat();
    thread_memory.write_scratch(copy.as_chunks().0).then_some(start)
}

/// BPF that allows our calls, and otherwise goes on to the program's filter. A jump says how many instructions to skip.
fn prefix() -> Vec<[u8; INSTRUCTION_BYTES]> {
    let instruction = |code: u32, if_true: usize, if_false: usize, operand: u32| {
        (u64::from(code) | (if_true as u64) << 16 | (if_false as u64) << 24 | u64::from(operand) << 32)
            .to_le_bytes()
    };
    let load = |offset| instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset);
    let cookie = Injector::seccomp_cookie();
    let count = OURS.len();
    // A wrong half of the cookie skips to the last instruction.
    let mut prefix = vec![
        load(SIXTH_ARGUMENT),
        instruction(BPF_JMP | BPF_JEQ, 0, count + 4, cookie as u32),
        load(SIXTH_ARGUMENT + 4),
        instruction(BPF_JMP | BPF_JEQ, 0, count + 2, (cookie >> 32) as u32),
        load(NUMBER),
    ];
    // A match skips to the `ret`, and the last mismatch skips over it.
    for (index, number) in OURS.into_iter().enumerate() {
        let left = count - 1 - index;
        prefix.push(instruction(BPF_JMP | BPF_JEQ, left, usize::from(left == 0), number as u32));
    }
    // The program's filter expects an accumulator of zero.
    prefix.extend([instruction(BPF_RET, 0, 0, SECCOMP_RET_ALLOW), instruction(BPF_LD | BPF_IMM, 0, 0, 0)]);
    prefix
}
