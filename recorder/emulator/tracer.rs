//! Which packets control flow makes, from the moment that tracing is switched on until it is switched off.
//!
//! | While the code is traced | Packets |
//! |---|---|
//! | a direct jump or call | none |
//! | a conditional branch, or a return that matches the return stack | a TNT bit |
//! | any other return, an indirect or a far branch | TIP |
//! | an interrupt or fault | FUP with where it came, and TIP |
//! | control leaves the traced code | TIP.PGD in place of the TIP |
//! | control comes back | MODE.Exec and TIP.PGE |

use crate::instruction::{InstructionKind, StartedInstruction};
use crate::msr::{Msrs, RtitCtl};
use crate::output::TraceOutput;
use crate::overflow::Overflow;
use crate::packets::{IpPacket, PacketEncoder};
use crate::qemu::VirtualCpu;
use crate::timing::TimingPackets;
use crate::variants::Variants;

/// How many calls the unit remembers for return compression.
const RETURN_STACK_DEPTH: usize = 64;

pub struct Tracer {
    ctl: RtitCtl,
    filters: Vec<std::ops::RangeInclusive<u64>>,
    packets: PacketEncoder,
    timing: TimingPackets,
    /// The manual's PacketEn: the current code is traced.
    packet_en: bool,
    returns: ReturnStack,
}

impl Tracer {
    /// Begins tracing with the instruction at `next`.
    pub fn start(cpu: &VirtualCpu, msrs: &Msrs, next: u64) -> Self {
        let variants = Variants::chosen();
        // Tracing starts anew at every context switch, and the position in the buffer gives each start its own schedule.
        let overflow =
            if variants.overflow { Overflow::scheduled(msrs.output_mask_ptrs) } else { Overflow::NEVER };
        let mut tracer = Self {
            ctl: msrs.ctl,
            filters: msrs.filters(),
            packets: PacketEncoder::new(TraceOutput::open(msrs), overflow, variants),
            timing: TimingPackets::new(msrs.ctl),
            packet_en: false,
            returns: ReturnStack::EMPTY,
        };
        if msrs.packet_byte_count() == 0 {
            tracer.psb_plus(cpu, next);
        } else {
            tracer.timing.tsc_packets(&mut tracer.packets);
        }
        tracer.transfer(None, next);
        tracer
    }

    /// Ends tracing before the instruction at `address`.
    pub fn stop(&mut self, msrs: &mut Msrs, address: u64) {
        self.before_packet();
        if self.packet_en {
            self.packets.ip(IpPacket::Fup, address);
            self.packets.tip_pgd_without_ip();
        }
        if self.packets.overflow.is_dropping() {
            self.packet_en = false;
            self.resume(address);
        }
        self.packets.output.close(msrs);
    }

    /// How often an overflow has begun or ended.
    pub fn overflow_changes(&self) -> u64 {
        self.packets.overflow.changes
    }

    #[inline]
    pub fn output(&mut self) -> &mut TraceOutput {
        &mut self.packets.output
    }

    /// A branch retired, and led to `target`.
    #[inline]
    pub fn retire(&mut self, cpu: &VirtualCpu, branch: StartedInstruction, target: u64) {
        match branch.kind {
            InstructionKind::Far | InstructionKind::InterruptReturn => self.jump(target),
            _ if !self.packet_en => {}
            _ if !self.passes_filters(target) => self.reach(target),
            InstructionKind::Conditional => self.tnt_bit(target != branch.next),
            InstructionKind::Call => self.returns.push(branch.next),
            InstructionKind::IndirectCall => {
                self.returns.push(branch.next);
                self.jump(target);
            }
            InstructionKind::IndirectJump => self.jump(target),
            InstructionKind::Return
                if self.returns.pop() == Some(target) && self.ctl.compresses_returns() =>
            {
                self.tnt_bit(true);
            }
            // Its TIP is never deferred, since a decoder takes a waiting TNT bit for a compressed return.
            InstructionKind::Return => self.transfer(None, target),
            InstructionKind::WriteCr3 => {
                self.before_packet();
                self.packets.pip(cpu.cr3());
            }
            _ => {}
        }
    }

    /// A branch whose TIP may be deferred. The manual allows that for near and far branches alike.
    #[inline]
    fn jump(&mut self, target: u64) {
        if self.packets.would_defer()
            && self.packet_en
            && self.ctl.traces(target)
            && self.passes_filters(target)
        {
            self.packets.defer(target);
        } else {
            self.transfer(None, target);
        }
    }

    #[inline]
    fn passes_filters(&self, address: u64) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|range| range.contains(&address))
    }

    /// Control has come to `address`, perhaps across the edge of a filter.
    #[inline]
    pub fn reach(&mut self, address: u64) {
        if self.filters.is_empty()
            || self.packet_en == (self.ctl.traces(address) && self.passes_filters(address))
        {
            return;
        }
        if std::mem::take(&mut self.packet_en) {
            self.before_packet();
            self.packets.ip(IpPacket::TipPgd, address);
        } else {
            self.transfer(None, address);
        }
    }

    /// Control went to `target` in a way that the code does not tell. An interrupt also has its `source`.
    #[inline]
    pub fn transfer(&mut self, source: Option<u64>, target: u64) {
        let is_traced = self.ctl.traces(target) && self.passes_filters(target);
        let was_enabled = std::mem::replace(&mut self.packet_en, is_traced);
        if was_enabled {
            self.before_packet();
            if let Some(source) = source {
                self.packets.ip(IpPacket::Fup, source);
            }
            if self.packet_en {
                self.packets.ip(IpPacket::Tip, target)
            } else {
                self.packets.tip_pgd_without_ip()
            }
        } else if self.packet_en {
            self.before_packet();
            self.packets.mode_exec_64();
            self.packets.ip(IpPacket::TipPge, target);
        }
    }

    /// The instruction at `next` is about to run, with all before it described.
    #[inline]
    pub fn begin_block(&mut self, cpu: &VirtualCpu, next: u64) {
        if self.packets.output.bytes_since_psb >= self.ctl.bytes_between_psbs() {
            self.before_packet();
            self.psb_plus(cpu, next);
        }
        if self.packets.overflow.ends_at_block() {
            self.resume(next);
        }
    }

    /// Ends an overflow. Outside the traced code there is no FUP, and the next TIP.PGE says where the path goes on.
    #[cold]
    fn resume(&mut self, next: u64) {
        self.returns = ReturnStack::EMPTY;
        self.packets.end_overflow();
        self.timing.skip_overflow(&mut self.packets);
        self.packets.ovf();
        self.timing.catch_up(&mut self.packets);
        if self.packet_en {
            self.packets.ip(IpPacket::Fup, next);
        }
    }

    /// Writes a PSB+, from which a decoder can begin. So nothing after it may depend on what came before.
    #[cold]
    fn psb_plus(&mut self, cpu: &VirtualCpu, next: u64) {
        self.returns = ReturnStack::EMPTY;
        self.packets.psb();
        self.timing.tsc_packets(&mut self.packets);
        if self.packet_en {
            if self.ctl.traces_kernel() {
                self.packets.pip(cpu.cr3());
            }
            self.packets.mode_exec_64();
            self.packets.ip(IpPacket::Fup, next);
        }
        self.packets.psbend();
    }

    #[inline]
    fn tnt_bit(&mut self, taken: bool) {
        // A TNT packet has the time of its first branch.
        if !self.packets.has_tnt_bits() {
            self.timing.catch_up(&mut self.packets);
        }
        self.packets.tnt_bit(taken);
    }

    /// Writes what has to precede any packet but a TNT: the bits that wait, and the timing packets that are due.
    #[inline]
    fn before_packet(&mut self) {
        self.packets.flush_tnt();
        self.timing.catch_up(&mut self.packets);
    }
}

/// The latest return addresses. Every return pops one, whether it matches or not.
struct ReturnStack {
    addresses: [u64; RETURN_STACK_DEPTH],
    top: usize,
    depth: usize,
}

impl ReturnStack {
    const EMPTY: Self = Self { addresses: [0; RETURN_STACK_DEPTH], top: 0, depth: 0 };

    fn push(&mut self, address: u64) {
        self.top = (self.top + 1) % RETURN_STACK_DEPTH;
        self.addresses[self.top] = address;
        self.depth = (self.depth + 1).min(RETURN_STACK_DEPTH);
    }

    fn pop(&mut self) -> Option<u64> {
        self.depth = self.depth.checked_sub(1)?;
        let address = self.addresses[self.top % RETURN_STACK_DEPTH];
        self.top = (self.top + RETURN_STACK_DEPTH - 1) % RETURN_STACK_DEPTH;
        Some(address)
    }
}
