//! The copier: a thread that keeps the code which packets refer to, as soon as the kernel reports it.
//!
//! Packets pass through here on their way to the writer, so that their code reaches the disk before them.

mod history;
mod kallsyms;
mod kcore;
mod kernel;
mod pages;
mod user;

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use ptrec_raw::{Address, Code, CodeSource, Generation, Record, SpaceId, Ticks, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

use super::clock::Clock;
use super::writer::Slice;
use crate::linux::{Region, start_worker};
use crate::output::Output;
pub use kallsyms::Kallsyms;
pub use kcore::KernelMemory;
pub use kernel::{KernelCode, KernelNews};
pub use user::{Inspector, UserCode};

/// Keeps a frame of records within the format's limit.
const BYTES_PER_RECORD: usize = 32 << 10;

pub enum Task {
    /// A new address space, and what it had mapped when its thread was stopped.
    NewSpace(SpaceId, Tid, Inspector, Vec<Region>),
    /// No recorded thread uses this address space any more.
    SpaceEnded(SpaceId, Clock),
    /// The supervisor may plant breakpoints here. They are no part of the program.
    Breakpoints(Vec<Address>),
    Round(Round),
    Write(Slice),
    /// Answers when all earlier tasks are done.
    Confirm(Sender<()>),
}

/// What all rings said about code since the last round, in order of time.
pub struct Round {
    pub complete_until: Ticks,
    pub mappings: Vec<(Ticks, SpaceId, Tid, Region)>,
    /// Address spaces whose mappings may have been missed since some time.
    pub unsure_spaces: Vec<(SpaceId, Tid, Ticks)>,
    pub kernel_news: Vec<(Ticks, KernelNews)>,
}

/// When code came to be where it is.
#[derive(Clone, Copy)]
enum Arrival {
    /// Nothing ran at its address before, so the time does not matter.
    First,
    Between(Ticks, Ticks),
}

impl Arrival {
    fn at(time: Ticks) -> Self {
        Self::Between(time, time)
    }
}

fn record_code(output: &Output, space: SpaceId, address: Address, source: CodeSource, arrival: Arrival) {
    output.record(match arrival {
        Arrival::First => Record::Code(Code { space, generation: Generation(0), address, source }),
        Arrival::Between(earliest, latest) => Record::Change { space, address, source, earliest, latest },
    });
}

/// Records bytes as `CodeSource::Generated` or `CodeSource::Patch`.
fn record_bytes(
    output: &Output,
    space: SpaceId,
    (address, bytes): (Address, &[u8]),
    kind: fn(Vec<u8>) -> CodeSource,
    arrival: Arrival,
) {
    for (offset, part) in (0..).step_by(BYTES_PER_RECORD).zip(bytes.chunks(BYTES_PER_RECORD)) {
        record_code(output, space, address.plus(offset), kind(part.to_vec()), arrival);
    }
}

struct Copier {
    output: Arc<Output>,
    kernel: Option<KernelCode>,
    spaces: FxHashMap<SpaceId, UserCode>,
    breakpoints: FxHashSet<Address>,
    saw_untrusted_code: bool,
}

/// The thread ends when the sender is dropped, and gives warnings for the user.
pub fn start(
    output: Arc<Output>,
    kernel: Option<KernelCode>,
    writer: Sender<Slice>,
) -> io::Result<(Sender<Task>, JoinHandle<Vec<String>>)> {
    let (sender, tasks) = mpsc::channel();
    let worker = start_worker("pt-copier", move || {
        let (spaces, breakpoints) = Default::default();
        let mut copier = Copier { output, kernel, spaces, breakpoints, saw_untrusted_code: false };
        for task in tasks {
            copier.perform(task, &writer);
        }
        copier.into_warnings()
    })?;
    Ok((sender, worker))
}

impl Copier {
    fn into_warnings(self) -> Vec<String> {
        let mut warnings: Vec<_> = self.kernel.into_iter().flat_map(|kernel| kernel.warnings).collect();
        if self.saw_untrusted_code {
            let warning = "some executable memory could change at any time, so what ran there is a gap; \
                have the runtime write a jitdump file, or use --engine soft";
            warnings.push(warning.to_owned());
        }
        warnings
    }

    fn perform(&mut self, task: Task, writer: &Sender<Slice>) {
        match task {
            Task::NewSpace(id, tid, inspector, regions) => {
                let mut space = UserCode::new(id, inspector, Arc::clone(&self.output));
                for region in regions {
                    space.mapped(tid, region, (Ticks(0), Ticks(0)), &self.breakpoints);
                }
                // Its thread is still stopped.
                space.settle(Ticks(u64::MAX));
                self.spaces.insert(id, space);
            }
            Task::SpaceEnded(id, clock) => {
                self.saw_untrusted_code |= self.spaces.remove(&id).is_some_and(|space| space.finish(&clock));
            }
            Task::Breakpoints(addresses) => self.breakpoints.extend(addresses),
            Task::Round(round) => self.follow(round),
            Task::Write(slice) => writer.send(slice).expect("the writer outlives the copier"),
            Task::Confirm(done) => drop(done.send(())),
        }
    }

    fn follow(&mut self, round: Round) {
        if let Some(kernel) = &mut self.kernel {
            kernel.follow(round.kernel_news, round.complete_until);
        }
        for (time, id, tid, region) in round.mappings {
            if let Some(space) = self.spaces.get_mut(&id) {
                space.mapped(tid, region, (time, time), &self.breakpoints);
            }
        }
        for (id, tid, since) in round.unsure_spaces {
            if let Some(space) = self.spaces.get_mut(&id) {
                space.read_again(tid, since, &self.breakpoints);
            }
        }
        self.spaces.values_mut().for_each(|space| space.settle(round.complete_until));
    }
}
