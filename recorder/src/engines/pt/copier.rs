//! The copier: the thread that keeps the code which packets refer to, as soon as the kernel reports it.
//!
//! It takes requests from one queue, in order. Batches of packets go through the same queue on their way to the
//! writer, so that their code reaches the recording before them. Where a thread's files and memory are about to change
//! or vanish, the supervisor keeps it stopped until the copier has caught up.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use ptrec_raw::{Address, SpaceId, Ticks, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::engines::interface::EngineReport;
use crate::linux::{Region, start_worker};
use crate::output::Output;
use crate::perf::code::{AddressSpaceReader, KernelCode, KernelCodeEvent, UserCode};
use crate::perf::{MappingChange, MissedMappings, PerfClock, StreamBatch};

pub enum CopierRequest {
    /// A new address space, and what it has mapped. Its thread is stopped.
    NewSpace {
        space: SpaceId,
        tid: Tid,
        reader: AddressSpaceReader,
        regions: Vec<Region>,
    },
    /// No recorded thread uses this address space any more. The clock is for the times in its jitdump file.
    SpaceEnded {
        space: SpaceId,
        clock: PerfClock,
    },
    /// The supervisor may plant breakpoints here. They are no part of the program.
    Breakpoints(Vec<Address>),
    Round(CodeChanges),
    Write(StreamBatch),
    /// Asks for an answer when all earlier requests are done.
    Confirm(Sender<()>),
}

/// What all rings said about code in one round. Mappings and kernel events are in order of time.
pub struct CodeChanges {
    /// All that happened before this time is in this round or an earlier one.
    pub complete_until: Ticks,
    pub mappings: Vec<(Ticks, MappingChange)>,
    /// Each with the time since which they may have been missed.
    pub missed_mappings: Vec<(Ticks, MissedMappings)>,
    pub kernel_events: Vec<(Ticks, KernelCodeEvent)>,
}

struct Copier {
    output: Arc<Output>,
    writer: Sender<StreamBatch>,
    kernel: Option<KernelCode>,
    spaces: FxHashMap<SpaceId, UserCode>,
    breakpoints: FxHashSet<Address>,
    saw_unknown_code: bool,
    executable_mappings: u64,
}

/// Starts the thread, which ends when the sender is dropped.
pub fn start(
    output: Arc<Output>,
    kernel: Option<KernelCode>,
    writer: Sender<StreamBatch>,
) -> io::Result<(Sender<CopierRequest>, JoinHandle<EngineReport>)> {
    let mut copier = Copier {
        output,
        writer,
        kernel,
        spaces: FxHashMap::default(),
        breakpoints: FxHashSet::default(),
        saw_unknown_code: false,
        executable_mappings: 0,
    };
    let (sender, requests) = mpsc::channel();
    let worker = start_worker("pt-copier", move || {
        for request in requests {
            copier.perform(request);
        }
        copier.into_report()
    })?;
    Ok((sender, worker))
}

impl Copier {
    fn perform(&mut self, request: CopierRequest) {
        match request {
            CopierRequest::NewSpace { space, tid, reader, regions } => {
                self.executable_mappings += regions.iter().filter(|region| region.executable).count() as u64;
                let output = Arc::clone(&self.output);
                self.spaces
                    .insert(space, UserCode::new(space, tid, reader, regions, &self.breakpoints, output));
            }
            CopierRequest::SpaceEnded { space, clock } => {
                if let Some(code) = self.spaces.remove(&space) {
                    self.saw_unknown_code |= code.finish(&clock);
                }
            }
            CopierRequest::Breakpoints(addresses) => self.breakpoints.extend(addresses),
            CopierRequest::Round(changes) => self.follow(changes),
            CopierRequest::Write(batch) => self.writer.send(batch).expect("the writer outlives the copier"),
            CopierRequest::Confirm(done) => _ = done.send(()),
        }
    }

    fn follow(&mut self, changes: CodeChanges) {
        if let Some(kernel) = &mut self.kernel {
            kernel.follow(changes.kernel_events, changes.complete_until);
        }
        for (time, MappingChange { space, tid, region, .. }) in changes.mappings {
            if let Some(code) = self.spaces.get_mut(&space) {
                self.executable_mappings += u64::from(region.executable);
                code.mapped(tid, region, time, &self.breakpoints);
            }
        }
        for (since, MissedMappings { space, tid, .. }) in changes.missed_mappings {
            if let Some(code) = self.spaces.get_mut(&space) {
                code.read_maps_again(tid, since, &self.breakpoints);
            }
        }
        for code in self.spaces.values_mut() {
            code.confirm_until(changes.complete_until);
        }
    }

    fn into_report(self) -> EngineReport {
        let mut report = EngineReport::default();
        report.statistics.add_count("executable-mappings", self.executable_mappings);
        if let Some(kernel) = self.kernel {
            let kernel = kernel.finish();
            for (name, count) in kernel.counts() {
                report.statistics.add_count(name, count);
            }
            report.warnings.extend(kernel.warnings);
        }
        if self.saw_unknown_code {
            let warning = "some executable memory could change at any time, so what ran there is a gap; \
                have the runtime write a jitdump file, or use --engine soft";
            report.warnings.push(warning.to_owned());
        }
        report
    }
}
