//! The program's instructions behind each fragment and exit.

use std::ops::Range;

use ptrec_raw::{Address, Generation};

use crate::engines::software::instruction::Retired;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FragmentId(pub u32);

/// A fragment's path.
pub struct Route {
    steps: Range<u32>,
    /// The address after the last step, if the fragment goes on there.
    pub end: Address,
    pub generation: Generation,
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub fragment: FragmentId,
    /// How many of the fragment's steps run before the branch.
    pub steps: u16,
    pub branch: Branch,
    /// `None` for an indirect branch.
    pub target: Option<Address>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Branch {
    /// The fragment just ends.
    None,
    /// The fragment's next step leaves it: a conditional branch by going the other way.
    Step,
    /// The fragment finds that its code has changed.
    Stale,
    /// The fragment may not read its code to find that out, so the next instruction must be stepped.
    Unreadable,
}

#[derive(Default)]
pub struct Routes {
    steps: Vec<Retired>,
    routes: Vec<Route>,
    pub exits: Vec<Exit>,
}

impl Routes {
    pub fn add(
        &mut self,
        steps: impl Iterator<Item = Retired>,
        end: Address,
        generation: Generation,
    ) -> FragmentId {
        let first = self.steps.len() as u32;
        self.steps.extend(steps);
        self.routes.push(Route { steps: first..self.steps.len() as u32, end, generation });
        FragmentId(self.routes.len() as u32 - 1)
    }

    pub fn route(&self, fragment: FragmentId) -> &Route {
        &self.routes[fragment.0 as usize]
    }

    pub fn steps(&self, fragment: FragmentId) -> &[Retired] {
        let steps = &self.route(fragment).steps;
        &self.steps[steps.start as usize..steps.end as usize]
    }

    /// The instruction that takes an exit.
    pub fn branch(&self, exit: &Exit) -> Option<Retired> {
        (exit.branch == Branch::Step).then(|| self.steps(exit.fragment)[usize::from(exit.steps)].other_way())
    }

    /// All that runs from the fragment's start through the exit.
    pub fn path(&self, exit: &Exit) -> impl DoubleEndedIterator<Item = Retired> + use<'_> {
        self.steps(exit.fragment)[..exit.steps.into()].iter().copied().chain(self.branch(exit))
    }
}
