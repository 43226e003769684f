//! Turns tracepoints' samples into what the recording keeps.

use std::cell::OnceCell;

use ptrec_events::{Meaning, Tracepoint, Value};
use ptrec_raw::perf::{Body, Fields, Sample, Stamp};
use ptrec_raw::{Address, Pid, StackFrame, TracepointHit};
use rustc_hash::FxHashMap;

use super::kernel_names::KernelNames;
use super::unwind::UserStacks;
use super::{Chosen, Stacks};
use crate::linux::Region;

/// The kernel's image and its modules lie here. Above are errors, and the marks in a call chain.
const KERNEL_CODE: std::ops::Range<u64> = 0xffff_ffff_8000_0000..0xffff_ffff_ff00_0000;

pub struct Hits {
    by_id: FxHashMap<u16, Tracepoint>,
    /// Reading them takes a while, and many tracepoints need none.
    kernel: OnceCell<KernelNames>,
    user: Option<UserStacks>,
}

impl Hits {
    pub fn new(chosen: &[Chosen], stacks: Stacks) -> Self {
        Self {
            by_id: chosen.iter().map(|it| (it.tracepoint.id, it.tracepoint.clone())).collect(),
            kernel: OnceCell::new(),
            user: (stacks == Stacks::Both).then(UserStacks::default),
        }
    }

    pub fn mapped(&mut self, pid: Pid, region: &Region) {
        self.user.iter_mut().for_each(|user| user.mapped(pid, region));
    }

    /// Follows processes' lives.
    pub fn follow(&mut self, record: &Body) {
        self.user.iter_mut().for_each(|user| user.follow(record));
    }

    pub fn read(&mut self, stamp: Stamp, sample: &Sample) -> Option<(&Tracepoint, TracepointHit)> {
        let mut stack = self.kernel_stack(sample.call_chain);
        stack.extend(self.user.iter_mut().flat_map(|user| user.unwind(stamp, sample)));
        let tracepoint = self.by_id.get(&Tracepoint::id_of(sample.raw)?)?;
        let symbols = self.symbols(tracepoint, sample.raw);
        Some((tracepoint, TracepointHit { cpu: stamp.cpu, data: sample.raw.to_vec(), stack, symbols }))
    }

    fn kernel(&self) -> &KernelNames {
        self.kernel.get_or_init(KernelNames::read)
    }

    fn kernel_stack(&self, mut chain: Fields) -> Vec<StackFrame> {
        let addresses = std::iter::from_fn(|| chain.u64()).filter(|address| KERNEL_CODE.contains(address));
        // A call may be its function's last instruction.
        let frame = |(depth, at)| self.kernel().frame(Address(at), Address(at - u64::from(depth > 0)));
        addresses.enumerate().map(frame).collect()
    }

    fn symbols(&self, tracepoint: &Tracepoint, record: &[u8]) -> Vec<(Address, String)> {
        let addresses =
            tracepoint.values(record).filter_map(|(field, value)| match (&field.meaning, value) {
                (Meaning::Number | Meaning::Pointer | Meaning::MsrValue, Value::Number(number)) => {
                    u64::try_from(number).ok().filter(|it| KERNEL_CODE.contains(it)).map(Address)
                }
                _ => None,
            });
        addresses.filter_map(|address| Some((address, self.kernel().symbol(address)?))).collect()
    }
}
