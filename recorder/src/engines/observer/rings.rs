//! The events on each CPU, and emptying their rings in rounds. A round only copies memory.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use perf_event::events::{Software, Tracepoint};
use perf_event::{Builder, Counter};
use ptrec_cli::file_size;
use ptrec_raw::perf::Stamp;
use ptrec_raw::{GapCause, Tid};

use super::{Plan, Scope};
use crate::linux::procfs;
use crate::machine;
use crate::output::Output;
use crate::perf::Obstacle;
use crate::perf::budget::{Budget, RingSizes};
use crate::perf::clock::{Clock, Nanos};
use crate::perf::events::{Subject, builder, redirected};
use crate::perf::source::{Events, Findings, Source};
use crate::perf::writer::{Backlog, Slice};
use crate::perf::{RecordRing, Waker};

const SMALLEST_RING: u64 = 64 << 10;
/// Covers a path, and a patch of the kernel.
const LONGEST_RECORD: u64 = 8 << 10;

/// What a ring's records are about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    Tasks { cpu: u32 },
    Tracepoints { cpu: u32 },
    KernelCode,
}

struct Ring {
    topic: Topic,
    owner: Counter,
    records: RecordRing,
    /// The events that write here.
    members: Vec<Counter>,
    longest_record: u64,
    /// The kernel reports a loss only with the next record that fits.
    may_owe_a_loss: bool,
}

/// What the rings held.
pub struct Round {
    pub clock: Clock,
    /// All that happened before this time is in this round or an earlier one.
    pub complete_until: Nanos,
    pub records: Vec<(Topic, Vec<u8>)>,
    /// Rings that may have lost records, and will not say so themselves.
    pub overflowed: Vec<Topic>,
    pub first_threads: Vec<Stamp>,
    pub slices: Vec<Slice>,
    /// The time in which PT has been on.
    pub traced: Range<Nanos>,
    pub is_last: bool,
}

pub struct Rings {
    scope: Scope,
    clock: Clock,
    rings: Vec<Ring>,
    units: Vec<Source>,
    findings: Findings,
    traced: Range<Nanos>,
    interpreter: Sender<Round>,
    pub backlog: Backlog,
}

impl Rings {
    /// Threads' lives are reported from now on. The rest waits for [`Self::begin`].
    pub fn open(plan: &Plan, scope: Scope, output: &Arc<Output>, interpreter: Sender<Round>) -> Result<Self> {
        let (mut clock, mut rings, mut units) = (Clock::new(), Vec::new(), Vec::new());
        let sizes = Budget::new(plan.ring_bytes).sizes_for_cpus(plan.online_cpus.len());
        let opener = Opener::new(scope).context("cannot list the process's threads")?;
        for &cpu in plan.online_cpus.iter().filter(|_| plan.follows_tasks()) {
            let mut ring = Ring::open(Topic::Tasks { cpu }, cpu, sizes.records)?;
            ring.members = opener.open(&ring, cpu, Software::DUMMY, |event| {
                event.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
                event.context_switch(plan.pt.is_some());
            })?;
            if let Some(pt) = plan.pt.as_ref().filter(|_| plan.cpus.contains(&cpu)) {
                if let Some(syscalls) = pt.syscalls {
                    let events = syscalls.open(Subject::Cpu(cpu), Some(&ring.owner));
                    ring.members.extend(events.map_err(|error| Obstacle::from_open(&error, 0))?);
                }
                let sizes = RingSizes { records: SMALLEST_RING, ..sizes };
                let events = Events::open_unit(Subject::Cpu(cpu), &pt.tracing, sizes, 0)?;
                units.push(Source::of_cpu(events, output.new_cpu_stream(cpu), clock.advance()));
            }
            rings.push(ring);
        }
        for &cpu in plan.cpus.iter().filter(|_| !plan.tracepoints.is_empty()) {
            rings.push(Ring::of_tracepoints(plan, &opener, cpu, sizes.packets)?);
        }
        let (findings, backlog) = Default::default();
        Ok(Self {
            scope,
            clock,
            rings,
            units,
            findings,
            traced: Nanos(u64::MAX)..Nanos(u64::MAX),
            interpreter,
            backlog,
        })
    }

    pub fn add_patch_rings(&mut self, rings: Vec<(Counter, RecordRing)>) {
        self.rings
            .extend(rings.into_iter().map(|(owner, records)| Ring::new(Topic::KernelCode, owner, records)));
    }

    pub fn wake(&self, waker: &Waker) -> io::Result<()> {
        let units = self.units.iter().map(|unit| &unit.events.pt);
        self.rings.iter().map(|ring| &ring.owner).chain(units).try_for_each(|event| waker.watch(event))
    }

    pub fn begin(&mut self) -> io::Result<()> {
        self.units.iter_mut().try_for_each(|unit| unit.events.pt.enable())?;
        self.traced.start = self.clock.advance();
        let waits_for_exec = matches!(self.scope, Scope::Launched(_));
        self.tracepoints().filter(|_| !waits_for_exec).try_for_each(Counter::enable)
    }

    fn tracepoints(&mut self) -> impl Iterator<Item = &mut Counter> {
        let rings = self.rings.iter_mut().filter(|ring| matches!(ring.topic, Topic::Tracepoints { .. }));
        rings.flat_map(|ring| &mut ring.members)
    }

    /// Threads' lives and the kernel's code are still followed.
    pub fn stop(&mut self) {
        // A tracepoint that stays on only adds true events.
        self.tracepoints().for_each(|event| drop(event.disable()));
        self.traced.end = self.clock.advance();
        self.units.iter_mut().for_each(|unit| unit.stop(&mut self.findings));
    }

    /// With too much on its way to the disk, the rings are left to fill: a marked gap beats running out of memory.
    pub fn round(&mut self) {
        if !self.backlog.is_too_large() && self.traced.end == Nanos(u64::MAX) {
            let now = self.drain_units();
            self.pass_on(now, false);
        }
    }

    /// Returns warnings for the user.
    pub fn last_round(&mut self, cause: Option<GapCause>) -> Vec<String> {
        let now = self.drain_units();
        for unit in &mut self.units {
            // Draining a full ring starts its unit again.
            unit.stop(&mut self.findings);
            cause.iter().for_each(|cause| unit.timeline.gap(machine::now(), cause.clone()));
        }
        self.pass_on(now, true);
        let size = self.units.iter().map(|unit| unit.events.sizes.packets).min().unwrap_or(0);
        let full = format!(
            "a CPU's ring of {} was full, so the trace has gaps; raise --buffer-size",
            file_size(size)
        );
        let vmx = "this CPU cannot trace while VMX is on, so the trace has gaps; unload kvm_intel".to_owned();
        self.findings
            .ring_was_full
            .then_some(full)
            .into_iter()
            .chain(self.findings.vmx_was_on.then_some(vmx))
            .chain(self.findings.failures())
            .collect()
    }

    fn drain_units(&mut self) -> Nanos {
        let now = self.clock.advance();
        self.units.iter_mut().for_each(|unit| unit.drain(&self.clock, now, &mut self.findings));
        now
    }

    fn pass_on(&mut self, complete_until: Nanos, is_last: bool) {
        let (mut records, mut overflowed) = (Vec::new(), Vec::new());
        for ring in &mut self.rings {
            let (bytes, was_full) = ring.records.take_with_longest(ring.longest_record);
            if !bytes.is_empty() {
                ring.may_owe_a_loss = was_full;
                self.backlog.add_bytes(bytes.len());
                records.push((ring.topic, bytes));
            }
            if (is_last || ring.topic == Topic::KernelCode) && std::mem::take(&mut ring.may_owe_a_loss) {
                overflowed.push(ring.topic);
            }
        }
        let due = self.units.iter_mut().filter(|unit| is_last || unit.slice_is_due());
        let slices = due.map(Source::take_slice).inspect(|slice| self.backlog.add(slice)).collect();
        let (first_threads, traced) = (std::mem::take(&mut self.findings.first_threads), self.traced.clone());
        self.clock.advance();
        let clock = self.clock.recent();
        let round =
            Round { clock, complete_until, records, overflowed, first_threads, slices, traced, is_last };
        // Nobody listens if the recording could not be started.
        self.interpreter.send(round).ok();
    }
}

impl Ring {
    fn new(topic: Topic, owner: Counter, records: RecordRing) -> Self {
        Self {
            topic,
            owner,
            records,
            members: Vec::new(),
            longest_record: LONGEST_RECORD,
            may_owe_a_loss: false,
        }
    }

    fn of_tracepoints(plan: &Plan, opener: &Opener, cpu: u32, size: u64) -> Result<Self> {
        let mut ring = Self::open(Topic::Tracepoints { cpu }, cpu, size)?;
        ring.longest_record = plan.stacks.longest_sample();
        for chosen in &plan.tracepoints {
            let (name, filter) = (&chosen.tracepoint.name, chosen.filter.as_deref().unwrap_or_default());
            let event = Tracepoint::with_id(chosen.tracepoint.id.into());
            let events = opener.open(&ring, cpu, event, |event| plan.stacks.set_up(event.enabled(false)));
            for event in events.with_context(|| format!("cannot record {name}"))? {
                chosen
                    .apply_filter(&event)
                    .with_context(|| format!("the kernel refuses the filter {filter} for {name}"))?;
                ring.members.push(event);
            }
        }
        Ok(ring)
    }

    /// The ring belongs to an idle event of our own, so that it outlives every thread that writes to it.
    fn open(topic: Topic, cpu: u32, size: u64) -> Result<Self, Obstacle> {
        let mut size = size.max(SMALLEST_RING);
        loop {
            let mut owner = builder(Software::DUMMY);
            owner.one_cpu(cpu as usize).enabled(false).wakeup_watermark(size as usize / 4);
            let owner = owner.build().map_err(|error| Obstacle::from_open(&error, 2))?;
            match RecordRing::map(&owner, size) {
                Ok(records) => return Ok(Self::new(topic, owner, records)),
                Err(_) if size > SMALLEST_RING => size /= 2,
                Err(error) => return Err(Obstacle::from_map(&error)),
            }
        }
    }
}

/// Opens an event for all that a scope covers.
struct Opener {
    scope: Scope,
    threads: Vec<Tid>,
}

impl Opener {
    fn new(scope: Scope) -> io::Result<Self> {
        let threads = match scope {
            Scope::Machine => Vec::new(),
            Scope::Running(pid) | Scope::Launched(pid) => procfs::threads(pid)?,
        };
        Ok(Self { scope, threads })
    }

    fn open(
        &self,
        ring: &Ring,
        cpu: u32,
        event: impl perf_event::events::Event + Copy,
        set_up: impl Fn(&mut Builder),
    ) -> Result<Vec<Counter>, Obstacle> {
        let whole = (self.scope == Scope::Machine).then_some(Subject::Cpu(cpu));
        let subjects = self.threads.iter().map(|&tid| Subject::Family(tid, cpu)).chain(whole);
        let opened = subjects.map(|subject| {
            let mut builder = subject.builder(event);
            set_up(&mut builder);
            if matches!(self.scope, Scope::Launched(_)) {
                builder.enabled(false).enable_on_exec(true);
            }
            redirected(builder.build()?, Some(&ring.owner))
        });
        let is_gone = |error: &io::Error| error.raw_os_error() == Some(libc::ESRCH);
        let opened = opened.filter(|event| !event.as_ref().is_err_and(is_gone)).collect::<io::Result<_>>();
        opened.map_err(|error| Obstacle::from_open(&error, if whole.is_some() { 0 } else { 1 }))
    }
}
