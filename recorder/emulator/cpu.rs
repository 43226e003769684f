//! One virtual CPU: turns QEMU's callbacks into retired branches, interrupts and register accesses.
//!
//! QEMU tells only that an instruction or a block starts. So a branch is settled when the next block starts:
//! either that is its target, or it is a handler whose frame says how far the CPU had come.

use std::ffi::c_uint;

use crate::address_log::AddressLog;
use crate::cpuid;
use crate::instruction::{BlockInstruction, InstructionKind, StartedInstruction, is_kernel};
use crate::interrupts::{Handlers, InterruptFrame, Vector};
use crate::msr::{self, Msrs, RtitCtl};
use crate::output;
use crate::qemu::Register::{Rax, Rbx, Rcx, Rdx, Rip, Rsp};
use crate::qemu::VirtualCpu;
use crate::tracer::Tracer;

pub struct Cpu {
    qemu: VirtualCpu,
    /// Has branches reported from the next block on.
    follow_control_flow: fn(),
    /// The address of the block that is running.
    block: u64,
    /// The branch that has started, and waits for the next block to settle it.
    branch: Option<StartedInstruction>,
    /// Where the latest `iret` was headed. That may be a handler's first instruction, and is no new interrupt.
    iret_target: u64,
    emulation: Option<Emulation>,
    /// It exists while TraceEn is set.
    tracer: Option<Tracer>,
    log: Option<AddressLog>,
    handlers: Handlers,
    msrs: Msrs,
}

/// A CPUID, RDMSR or WRMSR that QEMU is running, with the inputs that it may overwrite.
struct Emulation {
    instruction: StartedInstruction,
    eax: u32,
    ecx: u32,
}

impl Cpu {
    #[cold]
    pub fn attach(index: c_uint, follow_control_flow: fn()) -> Box<Self> {
        Box::new(Self {
            qemu: VirtualCpu::new(index),
            follow_control_flow,
            block: 0,
            branch: None,
            iret_target: 0,
            emulation: None,
            tracer: None,
            log: None,
            handlers: Handlers::default(),
            msrs: Msrs::default(),
        })
    }

    #[inline(always)]
    pub fn block_starts(&mut self) {
        self.block = self.qemu.get(Rip);
        if self.emulation.is_some() || self.tracer.is_some() {
            self.trace_block();
        }
    }

    #[inline(always)]
    pub fn branch_starts(&mut self, instruction: BlockInstruction) {
        if self.tracer.is_some() {
            self.branch = Some(instruction.in_block(self.block));
        }
    }

    pub fn system_instruction_starts(&mut self, instruction: BlockInstruction) {
        if instruction.kind.is_emulated() {
            let (eax, ecx) = (self.qemu.get(Rax) as u32, self.qemu.get(Rcx) as u32);
            self.emulation = Some(Emulation { instruction: instruction.in_block(self.block), eax, ecx });
        } else if self.tracer.is_some() {
            self.branch_starts(instruction);
            [self.iret_target] = self.qemu.read(self.qemu.get(Rsp)).unwrap_or([0]);
        }
    }

    #[inline]
    pub fn log_instruction(&mut self, instruction: BlockInstruction) {
        if let Some((log, tracer)) = self.log.as_mut().zip(self.tracer.as_mut()) {
            let started = instruction.in_block(self.block);
            let traced = self.msrs.ctl.traces(started.address) && !tracer.output().has_stopped();
            log.instruction_starts(started, traced, tracer.overflow_changes());
        }
    }

    #[inline(never)]
    fn trace_block(&mut self) {
        if self.emulation.is_some() {
            self.finish_emulation();
        }
        let branch = self.branch.take();
        let vector = self.interrupt_at(self.block, branch);
        if let Some(vector) = vector {
            self.interrupted(branch, vector, self.block, self.qemu.get(Rsp));
        }
        let Some(tracer) = &mut self.tracer else { return };
        // QEMU starts a call afresh if it pushed onto a page with translated code.
        let restarted = |branch: &StartedInstruction| {
            branch.address == self.block
                && matches!(branch.kind, InstructionKind::Call | InstructionKind::IndirectCall)
        };
        if let Some(branch) = branch.filter(|branch| vector.is_none() && !restarted(branch)) {
            tracer.retire(&self.qemu, branch, self.block);
        }
        tracer.reach(self.block);
        tracer.begin_block(&self.qemu, self.block);
        if std::mem::take(&mut tracer.output().wants_interrupt) {
            self.raise_interrupt();
        }
    }

    /// The interrupt that brought control to this address, if one did.
    #[inline]
    fn interrupt_at(&self, address: u64, branch: Option<StartedInstruction>) -> Option<Vector> {
        let vector = self.handlers.vector_at(address)?;
        let returned = branch.is_some_and(|branch| branch.kind == InstructionKind::InterruptReturn);
        (!returned || address != self.iret_target).then_some(vector)
    }

    /// Settles the pending branch by the frame on the stack, and traces the way into the handler.
    fn interrupted(&mut self, branch: Option<StartedInstruction>, vector: Vector, handler: u64, stack: u64) {
        let frame = InterruptFrame::read(&self.qemu, stack);
        let mut source = frame.address;
        if let Some(earlier) = self.interrupt_at(frame.address, branch) {
            // An NMI came before the first instruction of another handler.
            self.interrupted(branch, earlier, frame.address, frame.stack);
        } else {
            if let Some(log) = &mut self.log {
                log.interrupted(frame.address, vector);
            }
            match branch.zip(self.tracer.as_mut()) {
                // The FUP of `int n` has the instruction's own address, though the frame has the next one.
                Some((branch, _)) if branch.kind == InstructionKind::SoftwareInterrupt => {
                    source = branch.address
                }
                // The branch itself faulted, and did not retire.
                Some((branch, _)) if vector.is_fault() && frame.address == branch.address => {}
                Some((branch, tracer)) => tracer.retire(&self.qemu, branch, frame.address),
                None => {}
            }
        }
        if let Some(tracer) = &mut self.tracer {
            tracer.transfer(Some(source), handler);
        }
    }

    /// Raises the performance-monitoring interrupt, which Linux takes as an NMI.
    #[cold]
    fn raise_interrupt(&mut self) {
        self.msrs.perf_global_status |= Msrs::TRACE_TOPA_PMI;
        self.qemu.raise_nmi();
    }

    /// Completes CPUID, RDMSR or WRMSR, before any other instruction can see QEMU's result.
    pub fn finish_emulation(&mut self) {
        let Some(Emulation { instruction, eax, ecx }) = self.emulation.take() else { return };
        match instruction.kind {
            InstructionKind::Cpuid => {
                let registers = [Rax, Rbx, Rcx, Rdx];
                let answer = cpuid::amend(eax, ecx, registers.map(|register| self.qemu.get(register) as u32));
                for (register, value) in registers.into_iter().zip(answer) {
                    self.qemu.set(register, value.into());
                }
            }
            // In user code, RDMSR and WRMSR have faulted.
            _ if !is_kernel(instruction.address) => {}
            InstructionKind::ReadMsr => {
                if let Some(value) = self.msrs.read(ecx) {
                    self.qemu.set(Rax, value & 0xffff_ffff);
                    self.qemu.set(Rdx, value >> 32);
                }
            }
            _ => {
                let value = self.qemu.get(Rdx) << 32 | u64::from(eax);
                self.msrs.write(ecx, value);
                match ecx {
                    msr::IA32_RTIT_CTL => self.switch_tracing(RtitCtl(value), instruction),
                    // The driver sets this up some blocks before it switches tracing on.
                    msr::IA32_RTIT_OUTPUT_BASE if value != 0 => (self.follow_control_flow)(),
                    _ => {}
                }
            }
        }
    }

    fn switch_tracing(&mut self, control: RtitCtl, write: StartedInstruction) {
        if control.trace_en() && self.tracer.is_none() {
            if self.handlers.is_empty() {
                self.handlers = Handlers::read(&self.qemu);
            }
            self.log = AddressLog::open(self.msrs.output_base, output::is_new_trace(&self.msrs));
            self.tracer = Some(Tracer::start(&self.qemu, &self.msrs, write.next));
        } else if let Some(mut tracer) = self.tracer.take_if(|_| !control.trace_en()) {
            tracer.stop(&mut self.msrs, write.address);
            if let Some(log) = self.log.take() {
                log.close(write.address, tracer.overflow_changes());
            }
            if tracer.output().wants_interrupt {
                self.raise_interrupt();
            }
        }
    }
}
