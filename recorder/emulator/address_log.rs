//! A log of the addresses that ran while tracing was on, for tests to compare decoded traces with.
//!
//! It has a callback of its own at every instruction, and sees no packets. All that it shares with the tracer is
//! the recognition of interrupts. Each trace buffer gets a file, numbered in order of first use, with one hex
//! address a line. Buffers that begin while the folder is missing are not logged.
//!
//! The lines `overflow` and `resumed` stand where the unit began to drop packets and where it stopped. The addresses
//! between them are logged like all others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use crate::instruction::{InstructionKind, StartedInstruction, is_kernel};
use crate::interrupts::Vector;

static FOLDER: OnceLock<PathBuf> = OnceLock::new();
/// By the physical address of the buffer's table.
static FILES: Mutex<BTreeMap<u64, Option<File>>> = Mutex::new(BTreeMap::new());
static FILE_COUNT: AtomicU32 = AtomicU32::new(0);

pub fn write_into(folder: PathBuf) {
    FOLDER.get_or_init(|| folder);
}

pub fn is_wanted() -> bool {
    FOLDER.get().is_some()
}

pub struct AddressLog {
    file: BufWriter<File>,
    /// It is logged once something else starts, because until then it may fault.
    running: Option<StartedInstruction>,
    /// How many beginnings and ends of overflows have been logged.
    overflow_changes: u64,
}

impl AddressLog {
    /// Goes on with the file of the buffer at this physical address, or begins a new one.
    pub fn open(buffer: u64, is_new: bool) -> Option<Self> {
        let folder = FOLDER.get()?;
        let mut files = FILES.lock().ok()?;
        if is_new {
            let name = format!("{:04}", FILE_COUNT.fetch_add(1, Relaxed));
            files.insert(buffer, File::create(folder.join(name)).ok());
        }
        let file = files.get(&buffer)?.as_ref()?.try_clone().ok()?;
        Some(Self { file: BufWriter::with_capacity(1 << 16, file), running: None, overflow_changes: 0 })
    }

    pub fn instruction_starts(
        &mut self,
        instruction: StartedInstruction,
        traced: bool,
        overflow_changes: u64,
    ) {
        // QEMU starts a `rep` instruction anew for each repetition, and restarts others for reasons of its own.
        if !self.running.is_some_and(|running| running.address == instruction.address && !can_loop(running)) {
            self.retire();
        }
        self.note_overflows(overflow_changes);
        self.running = traced.then_some(instruction);
    }

    /// A handler was entered, which will return to `address`.
    pub fn interrupted(&mut self, address: u64, vector: Vector) {
        if let Some(running) = self.running {
            // In the kernel, `int3` stands in for an instruction while that is being patched.
            let is_patch = running.kind == InstructionKind::SoftwareInterrupt && is_kernel(running.address);
            // If the handler returns to the same instruction, that has not retired, unless it jumped to itself.
            let is_retried = running.address == address && (vector.is_fault() || !can_loop(running));
            if is_patch || is_retried {
                self.running = None;
            }
        }
        self.retire();
    }

    /// Tracing ended before the instruction at `address`.
    pub fn close(mut self, address: u64, overflow_changes: u64) {
        self.running = self.running.filter(|running| running.address != address);
        self.retire();
        self.note_overflows(overflow_changes);
    }

    fn note_overflows(&mut self, changes: u64) {
        while self.overflow_changes < changes {
            let line = if self.overflow_changes.is_multiple_of(2) { "overflow" } else { "resumed" };
            writeln!(self.file, "{line}").expect("the address log can be written");
            self.overflow_changes += 1;
        }
    }

    fn retire(&mut self) {
        if let Some(instruction) = self.running.take() {
            writeln!(self.file, "{:x}", instruction.address).expect("the address log can be written");
        }
    }
}

/// Whether the instruction can be its own successor.
fn can_loop(instruction: StartedInstruction) -> bool {
    matches!(
        instruction.kind,
        InstructionKind::Jump
            | InstructionKind::Conditional
            | InstructionKind::IndirectJump
            | InstructionKind::Return
    )
}
