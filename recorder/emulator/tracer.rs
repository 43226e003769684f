//! Which packets control flow makes, from the moment that tracing is switched on until it is switched off.

use crate::instruction::{Kind, Started};
use crate::msr::{Control, Msrs};
use crate::output::Output;
use crate::overflow::Overflow;
use crate::packets::{IpPacket, Packets};
use crate::qemu::VirtualCpu;
use crate::timing::Clock;
use crate::variants::Variants;

pub struct Tracer {
    control: Control,
    filters: Vec<std::ops::RangeInclusive<u64>>,
    packets: Packets,
    clock: Clock,
    /// The manual's PacketEn: the current code is traced.
    in_scope: bool,
    returns: ReturnStack,
}

impl Tracer {
    /// Begins tracing with the instruction at `next`.
    pub fn start(cpu: &VirtualCpu, msrs: &Msrs, next: u64) -> Self {
        let variants = Variants::chosen();
        // Tracing starts anew at every context switch, and the place in the buffer gives each start its own schedule.
        let overflow =
            if variants.overflow { Overflow::scheduled(msrs.output_position) } else { Overflow::NEVER };
        let mut tracer = Self {
            control: msrs.control,
            filters: msrs.filters(),
            packets: Packets::new(Output::open(msrs), overflow, variants),
            clock: Clock::new(msrs.control),
            in_scope: false,
            returns: ReturnStack::EMPTY,
        };
        if msrs.packet_byte_count() == 0 {
            tracer.synchronize(cpu, next);
        } else {
            tracer.clock.stamp(&mut tracer.packets);
        }
        tracer.transfer(None, next);
        tracer
    }

    /// Ends tracing before the instruction at `address`.
    pub fn stop(&mut self, msrs: &mut Msrs, address: u64) {
        self.before_packet();
        if self.in_scope {
            self.packets.ip(IpPacket::Source, address);
            self.packets.disable();
        }
        if self.packets.overflow.is_dropping() {
            self.in_scope = false;
            self.resume(address);
        }
        self.packets.output.close(msrs);
    }

    /// How often an overflow has begun or ended.
    pub fn overflow_changes(&self) -> u64 {
        self.packets.overflow.changes
    }

    #[inline]
    pub fn output(&mut self) -> &mut Output {
        &mut self.packets.output
    }

    /// A branch retired, and led to `target`.
    #[inline]
    pub fn retire(&mut self, cpu: &VirtualCpu, branch: Started, target: u64) {
        match branch.kind {
            Kind::Far | Kind::InterruptReturn => self.jump(target),
            _ if !self.in_scope => {}
            _ if !self.passes_filters(target) => self.reach(target),
            Kind::Conditional => self.outcome(target != branch.next),
            Kind::Call => self.returns.push(branch.next),
            Kind::IndirectCall => {
                self.returns.push(branch.next);
                self.jump(target);
            }
            Kind::IndirectJump => self.jump(target),
            Kind::Return if self.returns.pop() == Some(target) && self.control.compresses_returns() => {
                self.outcome(true);
            }
            // Its TIP is never deferred, since a decoder takes a waiting outcome for a compressed return.
            Kind::Return => self.transfer(None, target),
            Kind::WriteCr3 => {
                self.before_packet();
                self.packets.paging(cpu.cr3());
            }
            _ => {}
        }
    }

    /// A branch whose TIP may be deferred. The manual allows that for near and far branches alike.
    #[inline]
    fn jump(&mut self, target: u64) {
        if self.packets.would_defer()
            && self.in_scope
            && self.control.traces(target)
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
            || self.in_scope == (self.control.traces(address) && self.passes_filters(address))
        {
            return;
        }
        if std::mem::take(&mut self.in_scope) {
            self.before_packet();
            self.packets.ip(IpPacket::Disable, address);
        } else {
            self.transfer(None, address);
        }
    }

    /// Control went to `target` in a way that the code does not tell. An interrupt also has its `source`.
    #[inline]
    pub fn transfer(&mut self, source: Option<u64>, target: u64) {
        let is_traced = self.control.traces(target) && self.passes_filters(target);
        let was_in_scope = std::mem::replace(&mut self.in_scope, is_traced);
        if was_in_scope {
            self.before_packet();
            if let Some(source) = source {
                self.packets.ip(IpPacket::Source, source);
            }
            if self.in_scope { self.packets.ip(IpPacket::Target, target) } else { self.packets.disable() }
        } else if self.in_scope {
            self.before_packet();
            self.packets.mode_64_bit();
            self.packets.ip(IpPacket::Enable, target);
        }
    }

    /// The instruction at `next` is about to run, with all before it described.
    #[inline]
    pub fn begin_block(&mut self, cpu: &VirtualCpu, next: u64) {
        if self.packets.output.bytes_since_psb >= self.control.bytes_between_psbs() {
            self.before_packet();
            self.synchronize(cpu, next);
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
        self.clock.skip_overflow(&mut self.packets);
        self.packets.ovf();
        self.clock.catch_up(&mut self.packets);
        if self.in_scope {
            self.packets.ip(IpPacket::Source, next);
        }
    }

    #[cold]
    fn synchronize(&mut self, cpu: &VirtualCpu, next: u64) {
        self.returns = ReturnStack::EMPTY;
        self.packets.psb();
        self.clock.stamp(&mut self.packets);
        if self.in_scope {
            if self.control.traces_kernel() {
                self.packets.paging(cpu.cr3());
            }
            self.packets.mode_64_bit();
            self.packets.ip(IpPacket::Source, next);
        }
        self.packets.psb_end();
    }

    #[inline]
    fn outcome(&mut self, taken: bool) {
        if !self.packets.has_outcomes() {
            self.clock.catch_up(&mut self.packets);
        }
        self.packets.outcome(taken);
    }

    #[inline]
    fn before_packet(&mut self) {
        self.packets.flush_outcomes();
        self.clock.catch_up(&mut self.packets);
    }
}

/// The latest 64 return addresses. Every return pops one, whether it matches or not.
struct ReturnStack {
    addresses: [u64; 64],
    top: usize,
    depth: usize,
}

impl ReturnStack {
    const EMPTY: Self = Self { addresses: [0; 64], top: 0, depth: 0 };

    fn push(&mut self, address: u64) {
        self.top = (self.top + 1) % 64;
        self.addresses[self.top] = address;
        self.depth = (self.depth + 1).min(64);
    }

    fn pop(&mut self) -> Option<u64> {
        self.depth = self.depth.checked_sub(1)?;
        let address = self.addresses[self.top % 64];
        self.top = (self.top + 63) % 64;
        Some(address)
    }
}
