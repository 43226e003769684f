//! A data ring on one CPU that several events write into.

use anyhow::{Context, Result};
use perf_event::Counter;
use perf_event::events::{Software, Tracepoint};

use super::round::RingKind;
use super::scope::ScopeEvents;
use super::settings::ObserverSettings;
use crate::perf::access::TextPokeRing;
use crate::perf::events::{builder, set_filter};
use crate::perf::{DataRing, EventTarget, ParanoidLevel, Unavailable};

/// It holds two of the longest samples, which have a user stack.
pub const SMALLEST_RING: u64 = 64 << 10;
/// Covers a mapping's path, and a patch of the kernel.
const LONGEST_RECORD: u64 = 8 << 10;

pub struct CpuRing {
    pub kind: RingKind,
    /// The event whose ring it is.
    pub owner: Counter,
    ring: DataRing,
    /// The other events that write here.
    pub members: Vec<Counter>,
    longest_record: u64,
    /// Whether the ring was full when it last held anything. The kernel reports a loss only with the next record that
    /// fits, so until one comes a loss may be unreported.
    pub may_owe_a_loss: bool,
}

impl CpuRing {
    /// A ring for threads' lives and mappings, whose events are enabled. Context switches and syscalls are wanted only
    /// beside PT's packets.
    pub fn of_sideband(
        settings: &ObserverSettings,
        events: &ScopeEvents,
        cpu: u32,
        size: u64,
    ) -> Result<Self, Unavailable> {
        let mut ring = Self::open(RingKind::Sideband { cpu }, cpu, size)?;
        ring.members = events.open(cpu, &ring.owner, Software::DUMMY, |event| {
            event.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
            event.context_switch(settings.pt.is_some());
        })?;
        if settings.cpus.contains(&cpu)
            && let Some(syscalls) = settings.pt.as_ref().and_then(|pt| pt.syscalls)
        {
            let opened = syscalls.open(EventTarget::Cpu(cpu), Some(&ring.owner));
            ring.members
                .extend(opened.map_err(|error| Unavailable::from_open(&error, ParanoidLevel::WholeCpu))?);
        }
        Ok(ring)
    }

    /// A ring for the tracepoints of `-e`, whose events are still disabled.
    pub fn of_tracepoints(
        settings: &ObserverSettings,
        events: &ScopeEvents,
        cpu: u32,
        size: u64,
    ) -> Result<Self> {
        let mut ring = Self::open(RingKind::Tracepoints { cpu }, cpu, size)?;
        ring.longest_record = settings.stacks.longest_sample();
        for selected in &settings.tracepoints {
            let name = &selected.tracepoint.name;
            let event = Tracepoint::with_id(selected.tracepoint.id.into());
            let opened =
                events.open(cpu, &ring.owner, event, |event| settings.stacks.set_up(event.enabled(false)));
            for event in opened.with_context(|| format!("cannot record {name}"))? {
                if let Some(filter) = &selected.filter {
                    set_filter(&event, filter)
                        .with_context(|| format!("the kernel refuses the filter {filter} for {name}"))?;
                }
                ring.members.push(event);
            }
        }
        Ok(ring)
    }

    pub fn of_text_pokes(TextPokeRing { event, ring }: TextPokeRing) -> Self {
        Self::new(RingKind::TextPokes, event, ring)
    }

    /// Maps a ring, or a smaller one if that is refused. It belongs to an idle event of our own, so that it outlives
    /// every thread that writes to it.
    fn open(kind: RingKind, cpu: u32, size: u64) -> Result<Self, Unavailable> {
        let mut size = size.max(SMALLEST_RING);
        loop {
            let mut owner = builder(Software::DUMMY);
            owner.one_cpu(cpu as usize).enabled(false).wakeup_watermark(size as usize / 4);
            let owner = owner.build().map_err(|error| Unavailable::from_open(&error, ParanoidLevel::User))?;
            match DataRing::map(&owner, size) {
                Ok(ring) => return Ok(Self::new(kind, owner, ring)),
                Err(_) if size > SMALLEST_RING => size /= 2,
                Err(error) => return Err(Unavailable::from_map(&error)),
            }
        }
    }

    fn new(kind: RingKind, owner: Counter, ring: DataRing) -> Self {
        Self { kind, owner, ring, members: Vec::new(), longest_record: LONGEST_RECORD, may_owe_a_loss: false }
    }

    /// Takes all records that wait.
    pub fn take(&mut self) -> Vec<u8> {
        let taken = self.ring.take_with_longest(self.longest_record);
        if !taken.bytes.is_empty() {
            self.may_owe_a_loss = taken.was_full;
        }
        taken.bytes
    }
}
