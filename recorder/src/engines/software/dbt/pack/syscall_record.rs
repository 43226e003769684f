//! Reads a syscall's record in a log.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use ptrec_raw::{Abi, Address, EventKind, Ticks};
use ptrec_x86::SYSCALL_LENGTH;

use crate::engines::software::dbt::runtime::{ENTRY_BYTES, syscall_record as offsets};
use crate::engines::software::shared::instruction::{PacketEffect, RetiredInstruction};
use crate::engines::software::shared::stream::ThreadStream;
use crate::engines::software::shared::syscall::SyscallEntry;

pub struct SyscallRecord<'a>(&'a [AtomicU32]);

impl<'a> SyscallRecord<'a> {
    /// How many log entries it takes.
    pub const ENTRIES: usize = offsets::BYTES / ENTRY_BYTES;

    /// The record at the start of these entries, if there are enough of them.
    pub fn new(entries: &'a [AtomicU32]) -> Option<Self> {
        entries.get(..Self::ENTRIES).map(Self)
    }

    pub fn call(&self) -> SyscallEntry {
        SyscallEntry {
            abi: Abi::X86_64,
            number: self.0[offsets::NUMBER / ENTRY_BYTES].load(Relaxed),
            arguments: std::array::from_fn(|index| self.field(offsets::ARGUMENTS + 8 * index)),
            next: Address(self.field(offsets::NEXT)),
        }
    }

    pub fn result(&self) -> i64 {
        self.field(offsets::RESULT).cast_signed()
    }

    /// Adds the instruction, the call and its result.
    pub fn pack(&self, stream: &mut ThreadStream) {
        self.pack_without_result(stream);
        stream.event(Ticks(self.field(offsets::ENDED)), EventKind::SyscallResult(self.result()));
    }

    pub fn pack_without_result(&self, stream: &mut ThreadStream) {
        let call = self.call();
        let address = Address(call.next.0.wrapping_sub(SYSCALL_LENGTH));
        let instruction =
            RetiredInstruction::new(address, SYSCALL_LENGTH as u8, PacketEffect::LeaveUserSpace);
        // The exit before the record is of the same fragment, and has brought the generation up to date.
        stream.retire(instruction, stream.generation());
        stream.event(Ticks(self.field(offsets::BEGAN)), call.event());
    }

    fn field(&self, offset: usize) -> u64 {
        let half = |index: usize| u64::from(self.0[offset / ENTRY_BYTES + index].load(Relaxed));
        half(0) | half(1) << 32
    }
}
