//! Retranslates hot code along the paths that it really takes.
//!
//! The log is a free and exact profile. Where a chunk of it enters one fragment often, the way that most of those
//! visits go on becomes one long fragment: through loops, calls, returns and indirect branches, with one log entry.

use std::cmp::Reverse;

use ptrec_raw::{Address, Tid};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::cache::Cache;
use super::packer::Log;
use super::path::{End, Reader};
use super::routes::{Branch, Exit, FragmentId, Routes};
use super::script::{Draft, ExitId, Scripts};
use crate::engines::software::instruction::{Effect, Retired};
use crate::engines::software::space::Space;

/// A fragment is worth the work when it has been entered about this often.
const HOT: u32 = 800;
const FEWEST_VISITS: usize = 3;
const MOST_VISITS: usize = 32;
const MOST_INSTRUCTIONS: usize = 256;
/// A path ends where less than one in this many visits is still on it.
const THINNEST: usize = 8;
const MOST_TRIES: u8 = 5;
const MOST_PATHS_PER_SAMPLE: usize = 24;
const LONGEST_INTERVAL: u32 = 64;

/// What is known of an address space's hot code.
#[derive(Default)]
pub struct Heat {
    /// Chunks between samples. It grows while samples bring nothing new.
    interval: u32,
    skipped: u32,
    visits: FxHashMap<FragmentId, u32>,
    /// How often a path from this address has been planned.
    tries: FxHashMap<Address, u8>,
}

/// Looks at a log's next chunk, now and then, and retranslates what is hot in it.
pub fn speed_up(tid: Tid, log: &Log, space: &mut Space) {
    let heat = &mut space.cache.heat;
    heat.skipped += u32::from(log.is_at_chunk_start());
    let Some(ids) = (heat.skipped > heat.interval).then(|| log.sample()).flatten() else { return };
    let weight = std::mem::take(&mut heat.skipped);

    let routes = log.scripts.routes();
    let mut sample =
        Sample { ids: &ids, scripts: &log.scripts, routes: &routes, swallowed: FxHashMap::default() };
    let plans = sample.plans(&mut space.cache, weight);
    drop(routes);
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
    ids: &'a [ExitId],
    scripts: &'a Scripts,
    routes: &'a Routes,
    /// How many of a fragment's entries the planned paths will swallow.
    swallowed: FxHashMap<FragmentId, usize>,
}

/// Positions in the sample.
type Visits = SmallVec<[u16; 12]>;
const _: () = assert!(super::area::CHUNK_BYTES <= 128 << 10, "positions must fit");

/// One visit's way through the sample.
#[derive(Clone, Copy)]
struct Cursor<'a> {
    first_entry: usize,
    entry: usize,
    exit: &'a Exit,
    step: usize,
}

impl<'a> Sample<'a> {
    fn plans(&mut self, cache: &mut Cache, weight: u32) -> Vec<Plan> {
        let mut by_exit = FxHashMap::<ExitId, Visits>::default();
        for (entry, &id) in self.ids.iter().enumerate() {
            by_exit.entry(id).or_default().push(entry as u16);
        }
        let mut by_fragment = FxHashMap::<FragmentId, Visits>::default();
        for (exit, visits) in
            by_exit.into_iter().filter_map(|(id, visits)| Some((self.scripts.exit(self.routes, id)?, visits)))
        {
            by_fragment.entry(exit.fragment).or_default().extend(visits);
        }
        let mut candidates: Vec<_> =
            by_fragment.into_iter().filter(|(_, visits)| visits.len() >= FEWEST_VISITS).collect();
        candidates.retain(|(fragment, _)| cache.is_live(*fragment));
        candidates.sort_unstable_by_key(|(fragment, visits)| (Reverse(visits.len()), fragment.0));

        let (mut plans, heat) = (Vec::new(), &mut cache.heat);
        for (fragment, visits) in candidates {
            let remaining = visits.len().saturating_sub(self.swallowed.get(&fragment).copied().unwrap_or(0));
            let start = self.routes.steps(fragment)[0].address;
            let (total, tries) =
                (heat.visits.entry(fragment).or_default(), heat.tries.get(&start).copied().unwrap_or(0));
            *total = total.saturating_add(remaining as u32 * weight);
            let is_hot = tries < MOST_TRIES && *total >= HOT << (4 * tries);
            if !is_hot || 2 * remaining < visits.len() || plans.len() >= MOST_PATHS_PER_SAMPLE {
                continue;
            }
            *total = 0;
            heat.tries.insert(start, tries + 1);
            plans.extend(self.plan(&visits, |address| heat.tries.contains_key(&address)));
        }
        plans
    }

    /// The way that most visits take, if they would stay on it much longer than on the present translation.
    fn plan(&mut self, visits: &[u16], is_head: impl Fn(Address) -> bool) -> Option<Plan> {
        let stride = visits.len().div_ceil(MOST_VISITS);
        let cursor =
            |entry: usize| Some(Cursor { first_entry: entry, entry, exit: self.exit(entry)?, step: 0 });
        let mut cursors: Vec<_> =
            visits.iter().step_by(stride).filter_map(|&entry| cursor(entry.into())).collect();
        let present: usize = cursors.iter().map(|cursor| usize::from(cursor.exit.steps) + 1).sum();
        let fewest = (cursors.len() / THINNEST).max(2);
        let (mut plan, mut draft, mut covered) =
            (Plan { steps: Vec::new(), next: None }, Draft::default(), 0);
        let (mut moves, mut dropped, mut best_end) = (Vec::new(), Vec::new(), None);
        'path: while cursors.len() >= fewest {
            // Up to the next real choice all visits go the same way, so one is enough to ask.
            let (mut scout, before) = (cursors[0], plan.steps.len());
            let choice = loop {
                let Some((step, next)) = self.advance(&mut scout, 0) else { break None };
                if plan.steps.len() == MOST_INSTRUCTIONS || !draft.add(step) {
                    break 'path;
                } else if !step.is_silent() {
                    break Some(step);
                }
                covered += cursors.len();
                plan.steps.push(step);
                plan.next = Some(next);
                // Ending where another hot path starts keeps a loop from getting a translation for each instruction.
                best_end = is_head(next).then_some((plan.steps.len(), next)).or(best_end);
            };
            moves.clear();
            moves.extend(cursors.iter_mut().map(|cursor| self.advance(cursor, plan.steps.len() - before)));
            let Some((step, next)) =
                commonest(&moves).filter(|(step, _)| choice.is_some_and(|c| c.address == step.address))
            else {
                break;
            };
            covered += cursors.len();
            let mut moved = moves.iter();
            dropped.extend(cursors.extract_if(.., |_| moved.next() != Some(&Some((step, next)))));
            plan.steps.push(step);
            plan.next = Some(next)
                .filter(|_| matches!(step.effect, Effect::Outcome(_)) || 2 * cursors.len() > moves.len());
            if plan.next.is_none() {
                break;
            }
            best_end = is_head(next).then_some((plan.steps.len(), next)).or(best_end);
        }
        if let Some((length, next)) =
            best_end.filter(|(length, _)| plan.next.is_some() && 3 * length >= plan.steps.len())
        {
            plan.steps.truncate(length);
            plan.next = Some(next);
        }
        if 4 * covered <= 5 * present {
            return None;
        }
        for entry in dropped.iter().chain(&cursors).flat_map(|cursor| cursor.first_entry + 1..cursor.entry) {
            *self.swallowed.entry(self.exit(entry)?.fragment).or_default() += stride;
        }
        Some(plan)
    }

    /// Passes over `skipped` instructions. Returns the next one and the address after it.
    fn advance(&self, cursor: &mut Cursor<'a>, skipped: usize) -> Option<(Retired, Address)> {
        cursor.step += skipped;
        let step = self.step_at(cursor)?;
        cursor.step += 1;
        Some((step, self.step_at(cursor)?.address))
    }

    fn step_at(&self, cursor: &mut Cursor<'a>) -> Option<Retired> {
        loop {
            let (exit, steps) = (cursor.exit, usize::from(cursor.exit.steps));
            let length = steps + usize::from(exit.branch == Branch::Step);
            if cursor.step < steps {
                return Some(self.routes.steps(exit.fragment)[cursor.step]);
            } else if cursor.step < length {
                return self.routes.branch(exit);
            }
            *cursor = Cursor {
                entry: cursor.entry + 1,
                exit: self.exit(cursor.entry + 1)?,
                step: cursor.step - length,
                ..*cursor
            };
        }
    }

    /// `None` for a syscall.
    fn exit(&self, entry: usize) -> Option<&'a Exit> {
        self.scripts.exit(self.routes, *self.ids.get(entry)?)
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
