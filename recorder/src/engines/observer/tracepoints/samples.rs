//! Turns tracepoints' samples into what the recording keeps.

use std::cell::OnceCell;

use ptrec_events::{Meaning, Tracepoint, Value};
use ptrec_raw::perf::{Fields, PerfRecord, Sample, SampleId};
use ptrec_raw::{Address, Pid, StackFrame, TracepointHit};
use rustc_hash::FxHashMap;

use super::choice::SelectedTracepoint;
use super::kernel_names::KernelNames;
use super::stacks::SampledStacks;
use super::unwind::UserStacks;
use crate::linux::Region;

/// The kernel's image and its modules lie here. Above are negative error numbers, and the `PERF_CONTEXT_*`
/// markers in a call chain.
const KERNEL_CODE: std::ops::Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_ff00_0000;

pub struct SampleReader {
    by_id: FxHashMap<u16, Tracepoint>,
    /// Reading them takes a while, and many tracepoints need none.
    kernel: OnceCell<KernelNames>,
    user: Option<UserStacks>,
}

impl SampleReader {
    pub fn new(selected: &[SelectedTracepoint], stacks: SampledStacks) -> Self {
        Self {
            by_id: selected.iter().map(|one| (one.tracepoint.id, one.tracepoint.clone())).collect(),
            kernel: OnceCell::new(),
            user: (stacks == SampledStacks::Both).then(UserStacks::default),
        }
    }

    pub fn mapped(&mut self, pid: Pid, region: &Region) {
        if let Some(user) = &mut self.user {
            user.mapped(pid, region);
        }
    }

    /// Follows execs, forks and exits.
    pub fn follow_processes(&mut self, record: &PerfRecord) {
        if let Some(user) = &mut self.user {
            user.follow_processes(record);
        }
    }

    /// `None` if the sample is of no tracepoint that was selected.
    pub fn read(&mut self, id: SampleId, sample: &Sample) -> Option<(&Tracepoint, TracepointHit)> {
        let mut stack = self.kernel_stack(sample.call_chain);
        if let Some(user) = &mut self.user {
            stack.extend(user.unwind(id, sample));
        }
        let tracepoint = self.by_id.get(&Tracepoint::id_of(sample.raw)?)?;
        let symbols = self.symbols(tracepoint, sample.raw);
        Some((tracepoint, TracepointHit { cpu: id.cpu, data: sample.raw.to_vec(), stack, symbols }))
    }

    fn kernel(&self) -> &KernelNames {
        self.kernel.get_or_init(KernelNames::read)
    }

    fn kernel_stack(&self, mut chain: Fields) -> Vec<StackFrame> {
        let addresses = std::iter::from_fn(|| chain.u64()).filter(|address| KERNEL_CODE.contains(address));
        // A return address is named by the byte before it, because a call may be its function's last instruction.
        let frame = |(depth, at)| self.kernel().frame(Address(at), Address(at - u64::from(depth > 0)));
        addresses.enumerate().map(frame).collect()
    }

    /// Names for those of a record's values that are addresses in the kernel's code.
    fn symbols(&self, tracepoint: &Tracepoint, record: &[u8]) -> Vec<(Address, String)> {
        let addresses =
            tracepoint.values(record).filter_map(|(field, value)| match (&field.meaning, value) {
                (Meaning::Number | Meaning::Pointer | Meaning::MsrValue, Value::Number(number)) => {
                    u64::try_from(number).ok().filter(|number| KERNEL_CODE.contains(number)).map(Address)
                }
                _ => None,
            });
        addresses.filter_map(|address| Some((address, self.kernel().symbol(address)?))).collect()
    }
}
