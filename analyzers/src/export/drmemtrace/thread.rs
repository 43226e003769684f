//! Turns a thread's instructions and markers into records.
//!
//! DynamoRIO's tools expect more than the layout:
//!
//! - A syscall's kernel instructions follow its markers directly, so no timestamp is written inside a kernel segment.
//! - They stop at an instruction that they cannot decode, so those that we cannot are left out and counted.
//!
//! An export with accesses also keeps the rules of their `invariant_checker`, which accepts no other kind:
//!
//! - No timestamp stands between a branch and its target.
//! - Where instructions are missing, a new *window* begins.
//! - An instruction without data records touched no memory. So those whose addresses were lost are left out and counted.
//! - A signal's marker holds the address at which the thread goes on after the handler.
//! - A thread has at least one instruction.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use ptrec_trace::{Access, Address, Flow, KernelSegment, Marker, MarkerKind, Thread};
use rustc_hash::FxHashSet;

use super::FileSettings;
use super::data::PLACEHOLDER_ADDRESS;
use super::file::ThreadFile;
use super::restarts::restarting_signals;
use super::types::{MarkerType, TraceType};
use crate::linux::{is_error, is_sigreturn};
use crate::{Analyzer, Retired, Stretch, ThreadContext};

/// The first version that gives the outcomes of branches.
const VERSION_WITH_OUTCOMES: u64 = 5;

/// Counts of instructions that the export does not show as the trace does.
#[derive(Default)]
pub struct Differences {
    pub unknown: u64,
    /// Those whose addresses were lost.
    pub lost: u64,
    /// Those whose one data record stands for no access, or for several.
    pub merged: u64,
}

/// Which instruction the records so far allow next.
#[derive(Clone, Copy, PartialEq)]
enum Successor {
    /// At the start, and after a marker of a signal.
    Any,
    At(Address),
}

pub struct ThreadWriter<'a> {
    settings: &'a FileSettings<'a>,
    path: PathBuf,
    file: ThreadFile,
    differences: Differences,
    /// Where the latest instruction begins and ends, and where it sent control.
    last_start: Address,
    last_end: Address,
    last_target: Address,
    /// Whether the latest instruction was left out because its addresses were lost.
    lacks_addresses: bool,
    after_branch: bool,
    after_gap: bool,
    successor: Successor,
    window: u64,
    /// The positions of the signals after which a syscall began again.
    restarts: FxHashSet<u64>,
    /// The current instruction's.
    accesses: Vec<Access>,
}

impl<'a> ThreadWriter<'a> {
    pub fn new(settings: &'a FileSettings, path: PathBuf, thread: &Thread) -> Result<Self> {
        let restarts = settings.operands.map(|_| restarting_signals(settings.trace, thread)).transpose()?;
        Ok(Self {
            settings,
            file: ThreadFile::create(&path, thread, settings.version, settings.file_type)?,
            path,
            differences: Differences::default(),
            last_start: Address(0),
            last_end: Address(0),
            last_target: Address(0),
            lacks_addresses: false,
            after_branch: false,
            after_gap: false,
            successor: Successor::Any,
            window: 0,
            restarts: restarts.unwrap_or_default(),
            accesses: Vec::new(),
        })
    }

    pub fn finish(self) -> Result<Differences> {
        if self.file.finish()? == 0 && self.settings.operands.is_some() {
            fs::remove_file(&self.path)?;
        }
        Ok(self.differences)
    }

    /// Begins a window if the records so far do not lead to this address.
    #[inline]
    fn continue_at(&mut self, address: Address) {
        let follows = !self.after_gap && [Successor::Any, Successor::At(address)].contains(&self.successor);
        if !follows && self.wants_accesses() {
            self.window += 1;
            self.file.write_marker(MarkerType::WindowId, self.window);
        }
        self.after_gap = false;
    }

    #[inline]
    fn update_stamp(&mut self, context: &ThreadContext) {
        let stamp = self.file.stamp();
        if stamp.is_none()
            || (stamp != Some((context.time, context.cpu)) && context.segments().next().is_none())
        {
            self.file.write_stamp(context.time, context.cpu);
        }
    }

    /// Writes the instruction's own record, and returns whether it has one.
    #[inline]
    fn write_fetch(&mut self, retired: &Retired) -> Result<bool> {
        let instruction = retired.instruction;
        let encoding = self.settings.trace.encoding(instruction.encoding);
        self.last_start = instruction.address;
        self.last_end = instruction.end();
        self.last_target = retired.next.unwrap_or(instruction.end());
        if encoding.unknown {
            self.differences.unknown += 1;
            return Ok(false);
        }
        self.continue_at(instruction.address);
        let has_outcomes = self.settings.version >= VERSION_WITH_OUTCOMES;
        let record = match instruction.flow {
            Flow::Conditional if !has_outcomes => TraceType::InstrConditionalJump,
            Flow::Conditional if retired.taken => TraceType::InstrTakenJump,
            Flow::Conditional => TraceType::InstrUntakenJump,
            Flow::Jump => TraceType::InstrDirectJump,
            Flow::Call => TraceType::InstrDirectCall,
            Flow::IndirectJump | Flow::FarJump => TraceType::InstrIndirectJump,
            Flow::IndirectCall => TraceType::InstrIndirectCall,
            Flow::Return | Flow::FarReturn => TraceType::InstrReturn,
            Flow::Next | Flow::Syscall | Flow::FarCall => TraceType::Instr,
        };
        let is_indirect = matches!(
            record,
            TraceType::InstrIndirectJump | TraceType::InstrIndirectCall | TraceType::InstrReturn
        );
        let target = (has_outcomes && is_indirect).then(|| retired.next.unwrap_or_default());
        self.after_branch = !matches!(record, TraceType::Instr);
        self.successor = Successor::At(if self.after_branch { self.last_target } else { self.last_end });
        self.file.write_instruction(record, instruction, encoding, target)?;
        Ok(true)
    }
}

impl Analyzer for ThreadWriter<'_> {
    fn wants_accesses(&self) -> bool {
        self.settings.operands.is_some()
    }

    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        let shapes = &self.settings.shapes;
        let Some(operands) = self.settings.operands else {
            self.update_stamp(context);
            return stretch.instructions().try_for_each(|retired| {
                if self.write_fetch(&retired)? {
                    for &(record, size) in &shapes[retired.instruction.encoding.index()].placeholders {
                        self.file.write_reference(record, size, PLACEHOLDER_ADDRESS)?;
                    }
                }
                Ok(())
            });
        };
        self.lacks_addresses = stretch.lacks_addresses();
        if self.lacks_addresses {
            self.differences.lost += stretch.instruction_count();
            self.after_gap = true;
            return Ok(());
        }
        stretch.instructions_with_accesses().try_for_each(|(retired, accesses)| {
            if !self.after_branch {
                self.update_stamp(context);
            }
            if self.write_fetch(&retired)? {
                self.accesses.clear();
                self.accesses.extend(accesses);
                let shape = &shapes[retired.instruction.encoding.index()];
                let differs = shape.write(
                    &mut self.file,
                    retired.instruction,
                    operands.of(retired.id),
                    &self.accesses,
                )?;
                self.differences.merged += u64::from(differs);
            }
            Ok(())
        })
    }

    fn marker(&mut self, marker: &Marker, context: &ThreadContext) -> Result<()> {
        if self.file.stamp().is_none() {
            self.file.write_stamp(context.time, context.cpu);
        }
        match marker.kind {
            MarkerKind::Gap(_) => self.after_gap = true,
            // A syscall's markers must follow its instruction.
            MarkerKind::Syscall { .. } | MarkerKind::SyscallResult { .. } if self.lacks_addresses => {}
            MarkerKind::Syscall { call, .. } => {
                self.file.write_stamp(context.time, context.cpu);
                if let Some(number) = call.number {
                    self.file.write_marker(MarkerType::Syscall, number.into());
                }
                if is_sigreturn(call) {
                    self.file.write_marker(MarkerType::KernelXfer, self.last_end.0);
                    self.successor = Successor::Any;
                }
            }
            MarkerKind::SyscallResult { call, value } if is_error(value) && call.number.is_some() => {
                self.file.write_marker(MarkerType::SyscallFailed, value.unsigned_abs());
            }
            MarkerKind::SegmentStart(KernelSegment::Syscall(call)) => {
                self.file.write_marker(MarkerType::SyscallTraceStart, call.number.unwrap_or(u32::MAX).into())
            }
            MarkerKind::SegmentEnd(KernelSegment::Syscall(call)) => {
                self.file.write_marker(MarkerType::SyscallTraceEnd, call.number.unwrap_or(u32::MAX).into())
            }
            MarkerKind::SegmentStart(KernelSegment::Interrupt | KernelSegment::Fault) => {
                self.file.write_marker(MarkerType::HardwareEvent, self.last_target.0)
            }
            MarkerKind::SegmentEnd(KernelSegment::Interrupt | KernelSegment::Fault) => {
                self.file.write_marker(MarkerType::HardwareContextReturn, self.last_target.0)
            }
            MarkerKind::Signal { .. } if self.lacks_addresses => {}
            MarkerKind::Signal { number, interrupted } => {
                self.continue_at(interrupted);
                let restarts = interrupted == self.last_end && self.restarts.contains(&marker.position);
                let resumed = if restarts { self.last_start } else { interrupted };
                self.successor = Successor::Any;
                self.file.write_marker(MarkerType::KernelEvent, resumed.0);
                if number != 0 {
                    self.file.write_marker(MarkerType::SignalNumber, number.into());
                }
            }
            _ => {}
        }
        Ok(())
    }
}
