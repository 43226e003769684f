//! Retranslates hot code along the paths that it really takes.
//!
//! The log is a free and exact profile. Where a chunk of it enters one fragment often, the way that most of those
//! visits go on becomes one long fragment: through loops, calls, returns and indirect branches, with one log entry.

use std::cmp::Reverse;
use std::sync::Arc;

use ptrec_raw::{Address, Tid};
use rustc_hash::FxHashMap;

use super::packer::Log;
use super::path::{End, Reader};
use super::script::{Exit, ExitId, FragmentId, Routes};
use crate::software::instruction::{Effect, Retired};
use crate::software::return_stack::INLINED_DEPTH;
use crate::software::space::Space;

/// A fragment is worth the work when it has been entered about this often.
const HOT: u32 = 400;
const FEWEST_VISITS: usize = 3;
const MOST_VISITS: usize = 48;
const MOST_INSTRUCTIONS: usize = 256;
/// Calls, returns and indirect branches on one path, which bounds its scripts.
const MOST_TRANSFERS: usize = 32;
/// A path ends where less than one in this many visits is still on it.
const THINNEST: usize = 8;
const MOST_RETRANSLATIONS: u8 = 4;
const MOST_PATHS_PER_SAMPLE: usize = 24;
const LONGEST_INTERVAL: u32 = 64;

/// What is known of an address space's hot code.
#[derive(Default)]
pub struct Heat {
    /// Chunks between samples. It grows while samples bring nothing new.
    interval: u32,
    skipped: u32,
    visits: FxHashMap<FragmentId, u32>,
    retranslations: FxHashMap<Address, u8>,
}

/// Looks at a log's next chunk, now and then, and retranslates what is hot in it.
pub fn speed_up(tid: Tid, log: &Log, space: &mut Space) {
    let heat = &mut space.cache.heat;
    heat.skipped += u32::from(log.is_at_chunk_start());
    let Some(ids) = (heat.skipped > heat.interval).then(|| log.sample()).flatten() else { return };
    let weight = std::mem::take(&mut heat.skipped);

    let scripts = Arc::clone(&log.scripts);
    let plans = Sample::new(&ids, log, &scripts.routes()).plans(space, weight);
    let heat = &mut space.cache.heat;
    heat.interval =
        if plans.len() > 2 { heat.interval / 4 } else { LONGEST_INTERVAL.min(2 * heat.interval + 1) };
    for plan in plans {
        retranslate(tid, space, &plan);
    }
}

/// A path to translate.
struct Plan {
    steps: Vec<Retired>,
    /// Where it goes on, unless it ends in an indirect branch that has no favourite target.
    next: Option<Address>,
}

struct Sample<'a> {
    routes: &'a Routes,
    /// `None` for a syscall.
    exits: Vec<Option<&'a Exit>>,
    /// The entries that a planned path will swallow.
    covered: Vec<bool>,
}

/// One visit's way through the sample.
#[derive(Clone, Copy)]
struct Cursor {
    entry: usize,
    step: u16,
}

impl<'a> Sample<'a> {
    fn new(ids: &[u32], log: &Log, routes: &'a Routes) -> Self {
        let exits: Vec<_> = ids.iter().map(|&id| routes.exits.get(log.scripts.index(ExitId(id))?)).collect();
        Self { routes, covered: vec![false; exits.len()], exits }
    }

    fn plans(&mut self, space: &mut Space, weight: u32) -> Vec<Plan> {
        let mut entries = FxHashMap::<FragmentId, Vec<usize>>::default();
        for (index, exit) in self.exits.iter().enumerate() {
            if let Some(exit) = exit {
                entries.entry(exit.fragment).or_default().push(index);
            }
        }
        let mut entries: Vec<_> =
            entries.into_iter().filter(|(_, visits)| visits.len() >= FEWEST_VISITS).collect();
        entries.sort_unstable_by_key(|(_, visits)| (Reverse(visits.len()), visits[0]));

        let mut plans = Vec::new();
        for (fragment, mut visits) in entries {
            visits.retain(|&index| !self.covered[index]);
            let start = self.routes.routes[fragment.0 as usize].steps[0].address;
            let is_current = space.cache.is_live(fragment) && visits.len() >= FEWEST_VISITS;
            let heat = &mut space.cache.heat;
            let (total, done) = (
                heat.visits.entry(fragment).or_default(),
                heat.retranslations.get(&start).copied().unwrap_or(0),
            );
            *total += visits.len() as u32 * weight;
            if !is_current
                || done >= MOST_RETRANSLATIONS
                || *total < HOT << (4 * done)
                || plans.len() >= MOST_PATHS_PER_SAMPLE
            {
                continue;
            }
            *total = 0;
            let is_head = |address| address == start || heat.retranslations.contains_key(&address);
            if let Some(plan) = self.plan(&visits, is_head) {
                self.cover(&visits, &plan);
                heat.retranslations.insert(start, done + 1);
                plans.push(plan);
            }
        }
        plans
    }

    /// The way that most visits take, if they would stay on it much longer than on the present translation.
    fn plan(&self, visits: &[usize], is_head: impl Fn(Address) -> bool) -> Option<Plan> {
        let chosen = visits.iter().step_by(visits.len().div_ceil(MOST_VISITS));
        let mut cursors: Vec<_> = chosen.map(|&entry| Cursor { entry, step: 0 }).collect();
        let present: usize = cursors
            .iter()
            .filter_map(|cursor| self.exits[cursor.entry])
            .map(|exit| usize::from(exit.steps) + 1)
            .sum();
        let fewest = (cursors.len() / THINNEST).max(2);
        let (mut plan, mut covered, mut transfers, mut depth) =
            (Plan { steps: Vec::new(), next: None }, 0, 0, 0u8);
        // Ending at the start of another hot path keeps a loop from getting a translation for each of its instructions.
        let mut best_end = None;
        while cursors.len() >= fewest
            && plan.steps.len() < MOST_INSTRUCTIONS
            && transfers < MOST_TRANSFERS
            && depth < INLINED_DEPTH
        {
            let mut moves: Vec<_> = cursors.iter_mut().map(|cursor| self.advance(cursor)).collect();
            let Some((step, next)) = commonest(&moves) else { break };
            covered += cursors.len();
            let before = cursors.len();
            moves.reverse();
            cursors.retain(|_| moves.pop().flatten() == Some((step, next)));
            plan.steps.push(step);
            plan.next = Some(next);
            transfers += usize::from(!matches!(step.effect, Effect::None | Effect::Outcome(_)));
            match step.effect {
                Effect::Indirect | Effect::IndirectCall | Effect::Return if 2 * cursors.len() <= before => {
                    plan.next = None;
                    break;
                }
                Effect::Call | Effect::IndirectCall => depth += 1,
                Effect::Return => depth = depth.saturating_sub(1),
                _ => {}
            }
            if is_head(next) {
                best_end = Some((plan.steps.len(), next));
            }
        }
        if let Some((length, next)) =
            best_end.filter(|(length, _)| plan.next.is_some() && 3 * length >= plan.steps.len())
        {
            plan.steps.truncate(length);
            plan.next = Some(next);
        }
        (4 * covered > 5 * present).then_some(plan)
    }

    /// Marks the entries that the visits would no longer make.
    fn cover(&mut self, visits: &[usize], plan: &Plan) {
        for &entry in visits {
            if self.covered[entry] {
                continue;
            }
            let mut cursor = Cursor { entry, step: 0 };
            let mut last_entered = entry;
            for planned in &plan.steps {
                last_entered = cursor.entry;
                if self.advance(&mut cursor).is_none_or(|(step, _)| step != *planned) {
                    break;
                }
            }
            self.covered[entry..=last_entered].fill(true);
        }
    }

    /// The cursor's instruction, and the address after it.
    fn advance(&self, cursor: &mut Cursor) -> Option<(Retired, Address)> {
        let step = self.step_at(cursor)?;
        cursor.step += 1;
        Some((step, self.step_at(cursor)?.address))
    }

    fn step_at(&self, cursor: &mut Cursor) -> Option<Retired> {
        loop {
            let exit = (*self.exits.get(cursor.entry)?)?;
            if cursor.step < exit.steps {
                return Some(self.routes.routes[exit.fragment.0 as usize].steps[usize::from(cursor.step)]);
            } else if cursor.step == exit.steps && exit.branch.is_some() {
                return exit.branch;
            }
            (cursor.entry, cursor.step) = (cursor.entry + 1, 0);
        }
    }
}

fn commonest<T: Copy + PartialEq>(values: &[Option<T>]) -> Option<T> {
    let count = |value: &T| values.iter().filter(|other| other.as_ref() == Some(value)).count();
    let first = values.iter().flatten().next()?;
    if 2 * count(first) > values.len() {
        Some(*first)
    } else {
        values.iter().flatten().copied().max_by_key(count)
    }
}

/// Translates as much of a plan as still is the program's code. If that fails, the present translation stays.
fn retranslate(tid: Tid, space: &mut Space, plan: &Plan) {
    let Some(start) = plan.steps.first().map(|first| first.address) else { return };
    let Some(arena) = space.cache.arena_for(start, space.code.is_in_file(start)) else { return };
    if space.code.look_again(tid, start).is_err() {
        return;
    }
    let emulates_cpuid = space.settings.cpuid.is_some();
    let mut reader = Reader { tid, code: &mut space.code, watched: &space.watched, emulates_cpuid };
    let (mut steps, mut end) = (Vec::with_capacity(plan.steps.len()), plan.next.map_or(End::Branch, End::At));
    for (index, planned) in plan.steps.iter().enumerate() {
        let next = plan.steps.get(index + 1).map(|next| next.address).or(plan.next);
        match reader.step(planned.address).and_then(|step| step.following(*planned, next)) {
            Some(step) => steps.push(step),
            None => {
                end = End::At(planned.address);
                break;
            }
        }
    }
    let path = reader.finish(steps, end);
    space.discard_outdated();
    if let Some(path) = path {
        space.cache.install(&path, arena).ok();
    }
}
