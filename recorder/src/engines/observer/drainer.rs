//! The events on all CPUs, and emptying their rings in rounds. A round only copies memory.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use anyhow::{Context, Result};
use perf_event::Counter;
use ptrec_cli::file_size;
use ptrec_raw::GapCause;

use super::report::ObserverReport;
use super::ring::{CpuRing, SMALLEST_RING};
use super::round::{RingKind, Round};
use super::scope::{Scope, ScopeEvents};
use super::settings::ObserverSettings;
use crate::linux::tsc;
use crate::output::Output;
use crate::perf::access::TextPokeRing;
use crate::perf::{Backlog, Nanos, PerfClock, Poller, PtEvent, PtStream, RingBudget, RingSizes, Sideband};

/// A time that has not come yet.
const NOT_YET: Nanos = Nanos(u64::MAX);

#[derive(Clone, Copy, PartialEq, Eq)]
enum RoundKind {
    Ordinary,
    /// Nothing can wait for a later round.
    Last,
}

pub struct CpuDrainer {
    scope: Scope,
    clock: PerfClock,
    rings: Vec<CpuRing>,
    /// One for each CPU that PT traces.
    streams: Vec<PtStream>,
    sideband: Sideband,
    traced: Range<Nanos>,
    processor: Sender<Round>,
    pub backlog: Backlog,
}

impl CpuDrainer {
    /// Threads' lives are reported from now on. PT and the tracepoints wait for [`Self::begin`].
    pub fn open(
        settings: &ObserverSettings,
        scope: Scope,
        output: &Arc<Output>,
        processor: Sender<Round>,
    ) -> Result<Self> {
        let mut drainer = Self {
            scope,
            clock: PerfClock::new(),
            rings: Vec::new(),
            streams: Vec::new(),
            sideband: Sideband::default(),
            traced: NOT_YET..NOT_YET,
            processor,
            backlog: Backlog::default(),
        };
        let sizes = RingBudget::new(settings.ring_bytes).for_each_cpu(settings.online_cpus.len());
        let events = ScopeEvents::new(scope).context("cannot list the process's threads")?;
        if settings.follows_tasks() {
            // The sideband comes from all CPUs, because code that is mapped on one may run on another.
            for &cpu in &settings.online_cpus {
                drainer.rings.push(CpuRing::of_sideband(settings, &events, cpu, sizes.data)?);
                if let Some(pt) = &settings.pt
                    && settings.cpus.contains(&cpu)
                {
                    // Its own data ring gets only the driver's records.
                    let event = PtEvent::for_cpu(cpu, pt, RingSizes { data: SMALLEST_RING, ..sizes })?;
                    drainer.streams.push(PtStream::of_cpu(
                        event,
                        output.new_cpu_stream(cpu),
                        drainer.clock.advance(),
                    ));
                }
            }
        }
        if !settings.tracepoints.is_empty() {
            // These rings get the size of an AUX area, so that `--buffer-size` applies to them.
            for &cpu in &settings.cpus {
                drainer.rings.push(CpuRing::of_tracepoints(settings, &events, cpu, sizes.aux)?);
            }
        }
        Ok(drainer)
    }

    pub fn add_text_poke_rings(&mut self, rings: Vec<TextPokeRing>) {
        self.rings.extend(rings.into_iter().map(CpuRing::of_text_pokes));
    }

    /// Has every ring wake this poller.
    pub fn register_with(&self, poller: &Poller) -> io::Result<()> {
        for ring in &self.rings {
            poller.watch(&ring.owner)?;
        }
        for stream in &self.streams {
            poller.watch(&stream.event.counter)?;
        }
        Ok(())
    }

    /// Enables PT and the tracepoints.
    pub fn begin(&mut self) -> io::Result<()> {
        for stream in &mut self.streams {
            stream.event.counter.enable()?;
        }
        self.traced.start = self.clock.advance();
        // The kernel enables those of a launched command at its exec.
        if !matches!(self.scope, Scope::Launched(_)) {
            for event in self.tracepoint_events() {
                event.enable()?;
            }
        }
        Ok(())
    }

    /// Disables PT and the tracepoints. Threads' lives and the kernel's code are still followed.
    pub fn stop(&mut self) {
        for event in self.tracepoint_events() {
            // A tracepoint that stays on only adds true events.
            event.disable().ok();
        }
        self.traced.end = self.clock.advance();
        for stream in &mut self.streams {
            stream.stop(&mut self.sideband);
        }
    }

    fn tracepoint_events(&mut self) -> impl Iterator<Item = &mut Counter> {
        let rings = self.rings.iter_mut().filter(|ring| matches!(ring.kind, RingKind::Tracepoints { .. }));
        rings.flat_map(|ring| &mut ring.members)
    }

    /// Does nothing while the backlog is too large, nor after [`Self::stop`], when draining could start a unit again.
    pub fn round(&mut self) {
        if !self.backlog.is_too_large() && self.traced.end == NOT_YET {
            let began = self.drain_streams();
            self.pass_on(began, RoundKind::Ordinary);
        }
    }

    /// Passes on all that is left. With a cause, each stream ends in a gap.
    pub fn last_round(&mut self, cause: Option<GapCause>) {
        let began = self.drain_streams();
        for stream in &mut self.streams {
            // Draining a full AUX area starts its unit again.
            stream.stop(&mut self.sideband);
            if let Some(cause) = &cause {
                stream.timeline.gap(tsc::now(), cause.clone());
            }
        }
        self.pass_on(began, RoundKind::Last);
    }

    /// Adds the warnings and counts of PT's streams.
    pub fn add_to(&self, report: &mut ObserverReport) {
        let Some(smallest) = self.streams.iter().map(|stream| stream.event.sizes.aux).min() else { return };
        let status = &self.sideband.status;
        if status.truncations > 0 {
            let size = file_size(smallest);
            report
                .warnings
                .push(format!("a CPU's ring of {size} was full, so the trace has gaps; raise --buffer-size"));
        }
        if status.vmx_was_on {
            let warning = "this CPU cannot trace while VMX is on, so the trace has gaps; unload kvm_intel";
            report.warnings.push(warning.to_owned());
        }
        report.warnings.extend(status.kernel_warnings());
        for (name, count) in status.counts() {
            report.statistics.add_count(name, count);
        }
    }

    /// Returns the time at which it began.
    fn drain_streams(&mut self) -> Nanos {
        let began = self.clock.advance();
        for stream in &mut self.streams {
            stream.drain(&self.clock, began, &mut self.sideband);
        }
        began
    }

    /// Empties the data rings, and sends the round to the processor.
    fn pass_on(&mut self, complete_until: Nanos, kind: RoundKind) {
        let is_last = kind == RoundKind::Last;
        let mut records = Vec::new();
        let mut overflowed = Vec::new();
        for ring in &mut self.rings {
            let bytes = ring.take();
            if !bytes.is_empty() {
                self.backlog.add(bytes.len());
                records.push((ring.kind, bytes));
            }
            // The kernel's own report of a loss is awaited, unless there is no time left or patches are at stake. The
            // next patch, which would bring that report, may never come.
            if (is_last || ring.kind == RingKind::TextPokes) && std::mem::take(&mut ring.may_owe_a_loss) {
                overflowed.push(ring.kind);
            }
        }
        let mut batches = Vec::new();
        for stream in self.streams.iter_mut().filter(|stream| is_last || stream.batch_is_due()) {
            let batch = stream.take_batch();
            self.backlog.add(batch.bytes());
            batches.push(batch);
        }
        // One more reading puts the times of all these records between two.
        self.clock.advance();
        let round = Round {
            clock: self.clock.recent(),
            complete_until,
            records,
            overflowed,
            itrace_starts: std::mem::take(&mut self.sideband.itrace_starts),
            batches,
            traced: self.traced.clone(),
            is_last,
        };
        // Nobody listens if the recording could not be started.
        self.processor.send(round).ok();
    }
}
