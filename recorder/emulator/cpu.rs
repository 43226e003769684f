//! One virtual CPU: turns QEMU's callbacks into retired branches, interrupts and register accesses.
//!
//! QEMU tells only that an instruction or a block starts. So a branch is settled when the next block starts:
//! either that is its target, or it is a handler whose frame says how far the CPU had come.

use std::ffi::c_uint;

use crate::address_log::AddressLog;
use crate::cpuid;
use crate::instruction::{Instruction, Kind, Started, is_kernel};
use crate::interrupts::{Frame, Handlers, Vector};
use crate::msr::{self, Control, Msrs};
use crate::qemu::Register::{Rax, Rbx, Rcx, Rdx, Rip, Rsp};
use crate::qemu::VirtualCpu;
use crate::tracer::Tracer;

pub struct Cpu {
    qemu: VirtualCpu,
    block: u64,
    branch: Option<Started>,
    /// Where the latest `iret` was headed. That may be a handler's first instruction, and is no new interrupt.
    iret_target: u64,
    emulation: Option<Emulation>,
    tracer: Option<Tracer>,
    log: Option<AddressLog>,
    handlers: Handlers,
    msrs: Msrs,
}

/// A CPUID, RDMSR or WRMSR that QEMU is running, with the inputs that it may overwrite.
struct Emulation {
    instruction: Started,
    eax: u32,
    ecx: u32,
}

impl Cpu {
    #[cold]
    pub fn attach(index: c_uint) -> Box<Self> {
        Box::new(Self {
            qemu: VirtualCpu::new(index),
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
    pub fn branch_starts(&mut self, instruction: Instruction) {
        if self.tracer.is_some() {
            self.branch = Some(instruction.in_block(self.block));
        }
    }

    pub fn system_instruction_starts(&mut self, instruction: Instruction) {
        if instruction.kind.is_emulated() {
            let (eax, ecx) = (self.qemu.get(Rax) as u32, self.qemu.get(Rcx) as u32);
            self.emulation = Some(Emulation { instruction: instruction.in_block(self.block), eax, ecx });
        } else if self.tracer.is_some() {
            self.branch_starts(instruction);
            [self.iret_target] = self.qemu.read(self.qemu.get(Rsp)).unwrap_or([0]);
        }
    }

    #[inline]
    pub fn log_instruction(&mut self, instruction: Instruction) {
        if let Some((log, tracer)) = self.log.as_mut().zip(self.tracer.as_mut()) {
            let started = instruction.in_block(self.block);
            let traced = self.msrs.control.traces(started.address) && !tracer.output().has_stopped();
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
        let restarted = |branch: &Started| {
            branch.address == self.block && matches!(branch.kind, Kind::Call | Kind::IndirectCall)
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

    #[inline]
    fn interrupt_at(&self, address: u64, branch: Option<Started>) -> Option<Vector> {
        let vector = self.handlers.vector_at(address)?;
        let returned = branch.is_some_and(|branch| branch.kind == Kind::InterruptReturn);
        (!returned || address != self.iret_target).then_some(vector)
    }

    fn interrupted(&mut self, branch: Option<Started>, vector: Vector, handler: u64, stack: u64) {
        let frame = Frame::read(&self.qemu, stack);
        let mut source = frame.address;
        if let Some(earlier) = self.interrupt_at(frame.address, branch) {
            // An NMI came before the first instruction of another handler.
            self.interrupted(branch, earlier, frame.address, frame.stack);
        } else {
            if let Some(log) = &mut self.log {
                log.interrupted(frame.address, vector.is_fault());
            }
            match branch.zip(self.tracer.as_mut()) {
                Some((branch, _)) if branch.kind == Kind::SoftwareInterrupt => source = branch.address,
                Some((branch, _)) if vector.is_fault() && frame.address == branch.address => {}
                Some((branch, tracer)) => tracer.retire(&self.qemu, branch, frame.address),
                None => {}
            }
        }
        if let Some(tracer) = &mut self.tracer {
            tracer.transfer(Some(source), handler);
        }
    }

    #[cold]
    fn raise_interrupt(&mut self) {
        self.msrs.pmu_status |= Msrs::PMU_STATUS_PT;
        self.qemu.raise_nmi();
    }

    /// Completes CPUID, RDMSR or WRMSR, before any other instruction can see QEMU's result.
    pub fn finish_emulation(&mut self) {
        let Some(Emulation { instruction, eax, ecx }) = self.emulation.take() else { return };
        match instruction.kind {
            Kind::Cpuid => {
                let registers = [Rax, Rbx, Rcx, Rdx];
                let answer = cpuid::amend(eax, ecx, registers.map(|register| self.qemu.get(register) as u32));
                for (register, value) in registers.into_iter().zip(answer) {
                    self.qemu.set(register, value.into());
                }
            }
            _ if !is_kernel(instruction.address) => {}
            Kind::ReadMsr => {
                if let Some(value) = self.msrs.read(ecx) {
                    self.qemu.set(Rax, value & 0xffff_ffff);
                    self.qemu.set(Rdx, value >> 32);
                }
            }
            _ => {
                let value = self.qemu.get(Rdx) << 32 | u64::from(eax);
                self.msrs.write(ecx, value);
                match ecx {
                    msr::CONTROL => self.switch_tracing(Control(value), instruction),
                    // The driver sets this up some blocks before it switches tracing on.
                    msr::OUTPUT_BASE if value != 0 => crate::follow_control_flow(),
                    _ => {}
                }
            }
        }
    }

    fn switch_tracing(&mut self, control: Control, write: Started) {
        if control.enabled() && self.tracer.is_none() {
            if self.handlers.is_empty() {
                self.handlers = Handlers::read(&self.qemu);
            }
            let is_new =
                self.msrs.packet_byte_count() == 0 && self.msrs.output_position == Msrs::START_OF_TABLE;
            self.log = AddressLog::open(self.msrs.output_base, is_new);
            self.tracer = Some(Tracer::start(&self.qemu, &self.msrs, write.next));
        } else if let Some(mut tracer) = self.tracer.take_if(|_| !control.enabled()) {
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
