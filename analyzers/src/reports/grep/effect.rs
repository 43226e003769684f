//! Works out what some instructions do to a search, in a form that holds whenever they come again.
//!
//! For each step but the last, a search keeps the latest partial match that ends in it, since that leaves the most
//! slack. What instructions do to those depends on the past in one way only: whether a partial match that they
//! *inherit* is still open when its next step comes. Each time that this matters, the matcher here puts a
//! [`Question`]. The [`Effect`] that it finds is right for any past that gives the same answers.

use std::ops::Range;

use ptrec_trace::InstructionId;

use super::pattern::steps_in;
use super::sites::{SiteId, Sites};
use super::steps::StepTables;

/// A match of the pattern's first steps. The default is closed.
#[derive(Clone, Copy, Default)]
pub(super) struct PartialMatch {
    /// The first position at which the next step would come too late.
    pub deadline: u64,
    /// Its first instruction, and that instruction's number.
    pub site: SiteId,
    pub start: u64,
}

/// Whether the inherited partial match that ends in a step is still open after this many of the instructions.
#[derive(Clone, Copy)]
pub(super) struct Question {
    pub step: u8,
    pub offset: u32,
}

impl Question {
    /// The instructions begin at `position`.
    #[inline(always)]
    pub fn answer(self, partials: &[PartialMatch], position: u64) -> bool {
        position + u64::from(self.offset) < partials[usize::from(self.step)].deadline
    }
}

/// Where a partial match began. Most come to nothing, so the matcher looks up their sites only at the end.
#[derive(Clone, Copy)]
pub(super) enum Origin<Site = SiteId> {
    /// Where the inherited one that ends in this step did.
    Inherited(u8),
    /// After this many of the instructions.
    Own { site: Site, offset: u32 },
}

/// A partial match that the instructions leave behind. Its deadline counts from their start.
#[derive(Clone, Copy)]
pub(super) struct Update {
    pub step: u8,
    pub origin: Origin,
    pub deadline: u64,
}

#[derive(Default)]
pub(super) struct Effect {
    /// The questions that it depends on, in order. Each depends only on the answers before it.
    pub questions: Vec<(Question, bool)>,
    /// The inherited partial match that is completed: the step that it ended in, and the offset after the match.
    pub completed: Option<(u8, u32)>,
    /// The matches that lie wholly in the instructions, with their offsets.
    pub matches: Vec<(SiteId, Range<u32>)>,
    /// The last step comes first, so that no update changes what a later one inherits.
    pub updates: Vec<Update>,
}

/// The latest partial match that ends in some step.
#[derive(Clone, Copy)]
enum Latest {
    /// It is open at offsets below `open`, and closed from `closed` on. In between, that is not known yet.
    Inherited {
        open: u32,
        closed: u32,
    },
    New {
        origin: Origin<InstructionId>,
        deadline: u64,
    },
    /// A match has ended it.
    None,
}

/// It keeps its memory from one use to the next.
#[derive(Default)]
pub(super) struct Matcher {
    latest: Vec<Latest>,
    effect: Effect,
    length: u32,
}

impl Matcher {
    /// The effect of the `length` instructions in `slices` on `partials`, if they begin at `position`.
    pub fn effect_of(
        &mut self,
        tables: &StepTables,
        slices: impl Iterator<Item = Range<u32>>,
        length: u32,
        partials: &[PartialMatch],
        position: u64,
        sites: &mut Sites,
    ) -> &Effect {
        let sequence = &tables.sequence;
        self.begin(tables, length);
        let mut offset = 0;
        for ids in slices {
            for (&steps, id) in tables.of_instruction[ids.start as usize..ids.end as usize].iter().zip(ids) {
                // The last step goes first, so that one instruction never stands for two steps of a match.
                for step in steps_in(steps) {
                    let origin = match step.checked_sub(1) {
                        None => Some(Origin::Own { site: InstructionId(id), offset }),
                        Some(before) => self.origin_if_open(before, offset, partials, position),
                    };
                    let Some(origin) = origin else { continue };
                    if step + 1 == sequence.len() {
                        self.complete(origin, offset + 1, sites);
                        break;
                    }
                    let deadline = sequence.slack(step + 1).saturating_add(u64::from(offset) + 2);
                    self.latest[step] = Latest::New { origin, deadline };
                }
                offset += 1;
            }
        }
        self.list_updates(tables, sites);
        &self.effect
    }

    fn begin(&mut self, tables: &StepTables, length: u32) {
        self.length = length;
        // An inherited partial match ended before the first instruction, at the latest just before it.
        let closed = |next| tables.sequence.slack(next).saturating_add(1).min(length.into()) as u32;
        let inherited = |next| Latest::Inherited { open: 0, closed: closed(next) };
        self.latest.clear();
        self.latest.extend((1..tables.sequence.len()).map(inherited));
        self.effect.questions.clear();
        self.effect.completed = None;
        self.effect.matches.clear();
        self.effect.updates.clear();
    }

    fn origin_if_open(
        &mut self,
        step: usize,
        offset: u32,
        partials: &[PartialMatch],
        position: u64,
    ) -> Option<Origin<InstructionId>> {
        match &mut self.latest[step] {
            Latest::None => None,
            Latest::New { origin, deadline } => (u64::from(offset) < *deadline).then_some(*origin),
            Latest::Inherited { open, closed } => {
                while (*open..*closed).contains(&offset) {
                    // Mostly it is closed from the start or open to the end. Halving bounds the other cases.
                    let asked = match *open {
                        0 => offset,
                        _ if *closed == self.length => *closed - 1,
                        _ => offset.midpoint(*closed),
                    };
                    let question = Question { step: step as u8, offset: asked };
                    let is_open = question.answer(partials, position);
                    self.effect.questions.push((question, is_open));
                    (*open, *closed) = if is_open { (asked + 1, *closed) } else { (*open, asked) };
                }
                (offset < *open).then_some(Origin::Inherited(step as u8))
            }
        }
    }

    fn complete(&mut self, origin: Origin<InstructionId>, end: u32, sites: &mut Sites) {
        match origin {
            Origin::Inherited(step) => self.effect.completed = Some((step, end)),
            Origin::Own { site, offset } => self.effect.matches.push((sites.id(site), offset..end)),
        }
        self.latest.fill(Latest::None);
    }

    fn list_updates(&mut self, tables: &StepTables, sites: &mut Sites) {
        let length = u64::from(self.length);
        let has_matched = self.effect.completed.is_some() || !self.effect.matches.is_empty();
        for (step, latest) in self.latest.iter().enumerate().rev() {
            let (origin, deadline) = match *latest {
                Latest::New { origin, deadline } if deadline > length => match origin {
                    Origin::Inherited(step) => (Origin::Inherited(step), deadline),
                    Origin::Own { site, offset } => (Origin::Own { site: sites.id(site), offset }, deadline),
                },
                // The inherited one must be closed, unless its deadline has surely passed.
                _ if has_matched && tables.sequence.slack(step + 1) >= length => {
                    (Origin::Own { site: SiteId::default(), offset: 0 }, 0)
                }
                _ => continue,
            };
            self.effect.updates.push(Update { step: step as u8, origin, deadline });
        }
    }
}
