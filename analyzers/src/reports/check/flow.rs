//! Checks that each instruction is one that the instruction before could lead to.

use ptrec_trace::{
    Address, Flow, Instruction, KernelSegment, Marker, MarkerKind, Pass, Step, Trace, Transaction,
};

use super::Problems;
use crate::linux::is_sigreturn;

/// How a run's last block ends.
#[derive(Clone, Copy)]
pub(super) struct RunEnd {
    last: Instruction,
    /// Where control must go, if the code says.
    target: Option<Address>,
}

pub(super) fn run_end(trace: &Trace, steps: &[Step]) -> RunEnd {
    let step = steps[steps.len() - 1];
    let last = trace.block(step.block)[trace.block(step.block).len() - 1];
    let falls_through = last.flow == Flow::Next || (last.flow == Flow::Conditional && !step.taken);
    RunEnd { last, target: if falls_through { Some(last.end()) } else { last.direct_target() } }
}

/// Checks the blocks inside a run. That is the same for every pass, so once is enough.
pub(super) fn check_run(trace: &Trace, steps: &[Step], mut number: u64, problems: &mut Problems) {
    let mut expected = None;
    for (index, step) in steps.iter().enumerate() {
        let block = trace.block(step.block);
        require_arrival(expected, block[0].address, number, problems);
        let is_straight =
            block.windows(2).all(|pair| pair[0].flow == Flow::Next && pair[0].end() == pair[1].address);
        problems.require(is_straight, number, || {
            format!("the block at {} is not straight code", block[0].address)
        });
        expected = run_end(trace, &steps[index..=index]).target;
        number += block.len() as u64;
    }
}

#[inline]
fn require_arrival(expected: Option<Address>, found: Address, number: u64, problems: &mut Problems) {
    if let Some(expected) = expected {
        problems
            .require(expected == found, number, || format!("control goes to {found} in place of {expected}"));
    }
}

/// Where a thread may go on.
#[derive(Clone, Copy, Default)]
struct Expected {
    /// `None` allows any address.
    address: Option<Address>,
    /// A syscall instruction, which the kernel may restart.
    restart: Option<Address>,
}

impl Expected {
    #[inline]
    fn require(self, found: Address, number: u64, problems: &mut Problems) {
        require_arrival(self.address.filter(|_| self.restart != Some(found)), found, number, problems);
    }
}

#[derive(Default)]
pub(super) struct FlowChecker {
    /// Where the next instruction must be.
    next: Expected,
    /// Where user code goes on after the open kernel segments.
    user: Expected,
    /// How many kernel segments are open.
    depth: usize,
    last: Option<Instruction>,
}

impl FlowChecker {
    #[inline]
    pub fn pass(&mut self, pass: &Pass, run_end: RunEnd, problems: &mut Problems) {
        let RunEnd { last, target } = run_end;
        let end = pass.number + pass.times * pass.run.instructions;
        self.next.require(pass.run.address, pass.number, problems);
        if pass.times > 1 {
            require_arrival(target, pass.run.address, pass.number, problems);
        }
        if let Some(next) = pass.next {
            require_arrival(target, next, end, problems);
        }
        // After a syscall, user code goes on behind the instruction, or at it if the call is restarted.
        let enters_kernel = matches!(last.flow, Flow::Syscall | Flow::FarCall)
            && pass.next.is_none_or(|next| {
                next.is_kernel() && self.depth == 0 || next == last.end() || next == last.address
            });
        self.next = if enters_kernel {
            Expected { address: Some(last.end()), restart: Some(last.address) }
        } else {
            Expected { address: pass.next.or(target), restart: None }
        };
        self.last = Some(last);
    }

    pub fn marker(&mut self, marker: &Marker, problems: &mut Problems) {
        match &marker.kind {
            MarkerKind::Syscall { call, .. } => {
                let follows_one =
                    self.last.is_none_or(|last| last.flow == Flow::Syscall || last.address.is_kernel());
                problems.require(follows_one, marker.position, || {
                    "a syscall marker follows no syscall".to_owned()
                });
                // `sigreturn` may lead anywhere, and so may a syscall that could be one.
                if call.number.is_none() || is_sigreturn(*call) {
                    *self.user_code() = Expected::default();
                }
            }
            MarkerKind::SegmentStart(segment) => {
                if self.depth == 0 {
                    self.user =
                        if *segment == KernelSegment::Unknown { Expected::default() } else { self.next };
                }
                self.depth += 1;
                // The recorder's code is cut out of the kernel's by address, so control stays continuous there.
                if *segment != KernelSegment::Recorder || self.depth == 1 {
                    self.next = Expected::default();
                }
            }
            MarkerKind::SegmentEnd(_) => {
                self.depth = self.depth.saturating_sub(1);
                if self.depth == 0 {
                    self.next = self.user;
                }
            }
            MarkerKind::Signal { interrupted, .. } => {
                std::mem::take(self.user_code()).require(*interrupted, marker.position, problems);
            }
            MarkerKind::Exec { .. } => *self.user_code() = Expected::default(),
            MarkerKind::SwitchOut { .. } | MarkerKind::SwitchIn if self.depth > 0 => {
                self.next = Expected::default()
            }
            MarkerKind::Gap(gap) if gap.lacks_only_addresses() => {}
            MarkerKind::Gap(_)
            | MarkerKind::Filtered
            | MarkerKind::Machine(_)
            | MarkerKind::GuestSwitch
            | MarkerKind::Transaction(Transaction::Abort) => {
                *self = Self { depth: self.depth, ..Self::default() };
            }
            _ => {}
        }
    }

    fn user_code(&mut self) -> &mut Expected {
        if self.depth == 0 { &mut self.next } else { &mut self.user }
    }
}
