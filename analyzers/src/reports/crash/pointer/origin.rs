//! Where a value came from, and the way from there to the fault.

use std::ops::Range;

use ptrec_trace::{Address, InstructionId};

use super::data_flow::Role;

/// A way lists no more distinct instructions. Those in its middle are left out.
const MOST_STEPS: usize = 16;
/// No more origins are reported. Offsets give way to pointers.
const MOST_ORIGINS: usize = 4;

/// What the bad value was used as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PointerKind {
    Data,
    BranchTarget,
    ReturnAddress,
}

/// An instruction that moved or changed the value.
#[derive(Clone, Copy)]
pub struct Step {
    /// `None` for the faulting instruction, which is not in the trace's table.
    pub instruction: Option<InstructionId>,
    /// The number of its latest execution.
    pub number: u64,
    pub times: u64,
}

/// The way back from the fault.
#[derive(Clone)]
pub struct Way {
    pub role: Role,
    /// Latest first. An instruction in a loop is listed once.
    pub steps: Vec<Step>,
    pub lacks_steps: bool,
    /// How often a callee pushed the value's register and popped it again. Those instructions are not listed.
    pub saves: u64,
}

impl Way {
    pub const START: Self = Self { role: Role::Pointer, steps: Vec::new(), lacks_steps: false, saves: 0 };

    pub fn add(&mut self, instruction: Option<InstructionId>, number: u64) {
        match self.steps.iter_mut().find(|step| step.instruction == instruction) {
            Some(step) => step.times += 1,
            None => self.push(Step { instruction, number, times: 1 }),
        }
    }

    /// Adds the instruction at which the value began, which is listed last even if it is on the way too.
    pub fn end_with(&mut self, instruction: Option<InstructionId>, number: u64) {
        self.push(Step { instruction, number, times: 1 });
    }

    fn push(&mut self, step: Step) {
        if self.steps.len() == MOST_STEPS {
            self.steps.remove(MOST_STEPS / 2);
            self.lacks_steps = true;
        }
        self.steps.push(step);
    }

    pub fn as_role(&self, role: Role) -> Self {
        Self { role: self.role.max(role), ..self.clone() }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Load {
    pub instruction: Option<InstructionId>,
    pub number: u64,
    pub bytes: Range<Address>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Source {
    Load(Load),
    /// The way's last instruction made it from no register and no memory.
    Constant,
    /// A syscall's result.
    Syscall(String),
    StackPointer,
    /// It cannot be followed further, for this reason.
    Unknown(String),
}

pub struct Origin {
    pub way: Way,
    pub source: Source,
}

impl Origin {
    /// Whether both are one instruction's doing, as in two turns of a loop.
    fn repeats(&self, other: &Self) -> bool {
        let first = |origin: &Self| origin.way.steps.last().map(|step| step.instruction);
        match (&self.source, &other.source) {
            (Source::Load(a), Source::Load(b)) => a.instruction == b.instruction,
            (Source::Constant, Source::Constant) => first(self) == first(other),
            (a, b) => a == b,
        }
    }
}

pub struct Trails {
    pub kind: PointerKind,
    /// Pointers come before offsets.
    pub origins: Vec<Origin>,
    /// Whether further values went into the address.
    pub has_more: bool,
}

impl Trails {
    pub fn end(&mut self, mut way: Way, source: Source) {
        let origins = &mut self.origins;
        if let Source::Load(load) = &source {
            way.end_with(load.instruction, load.number);
        }
        let origin = Origin { way, source };
        if origins.iter().all(|known| !known.repeats(&origin)) {
            origins.push(origin);
            origins.sort_by_key(|it| (it.way.role, !matches!(it.source, Source::Load(_))));
            self.has_more |= origins.len() > MOST_ORIGINS;
            origins.truncate(MOST_ORIGINS);
        }
    }
}
