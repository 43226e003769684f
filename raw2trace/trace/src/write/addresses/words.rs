//! Goes through a chunk's words, and collects what their predictions leave over, and their summary.
//!
//! This is the inner loop of a conversion, so each run is prepared once. A pass compares all of its constant words at
//! once, and goes through only the others.
//!
//! Nearly every word is the address of one small access. So the summary marks each as if it were, and counts such
//! accesses by how often their sites ran. Only the other operands are taken apart. Their masks and lengths leave marks
//! too, which does no harm: a summary may say too much.

use super::BlockOperands;
use crate::addresses::sites::{Batches, RunWord, Sites};
use crate::addresses::{LARGEST_SMALL_ACCESS, SummaryBuilder};
use crate::operand::{Extent, MemoryOperand};
use crate::stored::addresses::{Prediction, Site};
use crate::{AccessKind, AccessSummary, RunId};

/// A whole word is stored whatever a column's width is, so this many spare bytes follow each column for a while.
const SPARE_BYTES: usize = size_of::<u64>();
/// This many constant words are compared in one step.
const LANES: usize = 4;

/// All that is stored of a chunk's words, besides their predictions.
pub(super) struct Leftovers {
    /// Each with the index of its word, in order.
    pub corrections: Vec<(usize, u64)>,
    pub columns: Vec<u8>,
    pub summary: AccessSummary,
}

impl Leftovers {
    /// `predictions` are by [`Site`].
    pub fn of(sites: &Sites, operands: &BlockOperands, predictions: &[Prediction], words: &[u64]) -> Self {
        let mut summary = SummaryBuilder::new();
        let roles = roles(sites, operands, &mut summary);
        let mut runs = Vec::new();
        sites.for_each_run(predictions, |words| runs.push(PreparedRun::new(words, &roles, &mut summary)));

        let mut states = vec![SiteState::default(); predictions.len()];
        let mut places = Vec::new();
        let mut length = 0;
        for (site, count) in sites.counts().filter(|(site, _)| predictions[site.index()].width > 0) {
            let end = length + usize::from(predictions[site.index()].width) * count;
            states[site.index()].cursor = length as u32;
            places.push(length..end);
            length = end + SPARE_BYTES;
        }
        let mut writer =
            WordWriter { states, columns: vec![0; length], corrections: Vec::new(), summary, done: 0 };
        let mut batches = Batches::default();
        while let Some(batch) = batches.next(sites) {
            for _ in 0..batch.turns {
                writer.add(&runs, &sites.passes.runs[batch.passes.clone()], words);
            }
        }

        let WordWriter { mut columns, mut corrections, summary, .. } = writer;
        let mut length = 0;
        for place in places {
            columns.copy_within(place.clone(), length);
            length += place.len();
        }
        columns.truncate(length);
        // Within a pass, those of its constant words have come first.
        corrections.sort_by_key(|(index, _)| *index);
        Self { corrections, columns, summary: summary.finish() }
    }
}

/// What a site means for the summary.
#[derive(Clone, Copy, Default)]
struct Role {
    is_write: bool,
    /// The operand that begins here, unless it is one small access.
    irregular: Option<MemoryOperand>,
}

/// The role of each site. This counts the small accesses.
fn roles(sites: &Sites, operands: &BlockOperands, summary: &mut SummaryBuilder) -> Vec<Role> {
    let mut roles = vec![Role::default(); sites.end().index()];
    for block in &sites.blocks {
        let mut site = block.sites.start as usize;
        for operand in operands[&block.id].iter() {
            if operand.extent == Extent::Whole && operand.size <= LARGEST_SMALL_ACCESS {
                summary.count(operand.kind, block.count.into());
                roles[site].is_write = operand.kind == AccessKind::Write;
            } else {
                roles[site].irregular = Some(*operand);
            }
            site += operand.word_count();
        }
    }
    roles
}

struct PreparedRun {
    word_count: usize,
    constants: Box<[Constants]>,
    variables: Box<[Variable]>,
    /// The operands that are not one small access, each with the index of its first word.
    irregular: Box<[(usize, MemoryOperand)]>,
}

/// Some consecutive words of a run. The alignment lets vector instructions use them where they are.
#[derive(Default)]
#[repr(align(16))]
struct Constants {
    values: [u64; LANES],
    /// All ones for a word that is constant, and else 0.
    masks: [u64; LANES],
}

/// A word of a run that is not constant.
struct Variable {
    /// Its index in the run.
    index: u32,
    site: Site,
    base: Site,
    width: u8,
    shift: u8,
    is_write: bool,
    lowest: u64,
    /// The bits that its column does not supply.
    outside: u64,
}

impl PreparedRun {
    /// This marks the constant words in the summary.
    fn new(words: &[RunWord], roles: &[Role], summary: &mut SummaryBuilder) -> Self {
        let mut constants = Vec::<Constants>::new();
        let (mut variables, mut irregular) = (Vec::new(), Vec::new());
        for (index, &RunWord { site, prediction, is_constant }) in words.iter().enumerate() {
            let Prediction { base, offset, width, shift } = prediction;
            let role = roles[site.index()];
            irregular.extend(role.irregular.map(|operand| (index, operand)));
            if is_constant {
                constants.resize_with(index / LANES + 1, Constants::default);
                constants[index / LANES].values[index % LANES] = offset;
                constants[index / LANES].masks[index % LANES] = u64::MAX;
                summary.mark(offset, role.is_write);
            } else {
                let (index, lowest, outside) = (index as u32, prediction.lowest(), !prediction.field());
                variables.push(Variable {
                    index,
                    site,
                    base,
                    width,
                    shift,
                    is_write: role.is_write,
                    lowest,
                    outside,
                });
            }
        }
        let (constants, variables, irregular) = (constants.into(), variables.into(), irregular.into());
        Self { word_count: words.len(), constants, variables, irregular }
    }

    /// Whether `words` begin with the run's constants. Near the chunk's end, it may say no although they do.
    #[inline(always)]
    fn has_its_constants(&self, words: &[u64]) -> bool {
        let Some(groups) = words.as_chunks::<LANES>().0.get(..self.constants.len()) else { return false };
        let mut wrong = [0; LANES];
        for (constants, words) in self.constants.iter().zip(groups) {
            for lane in 0..LANES {
                wrong[lane] |= (words[lane] ^ constants.values[lane]) & constants.masks[lane];
            }
        }
        wrong.into_iter().fold(0, |all, lane| all | lane) == 0
    }
}

#[derive(Clone, Copy, Default)]
struct SiteState {
    latest: u64,
    /// Where the next number of its column goes.
    cursor: u32,
}

struct WordWriter {
    /// By [`Site`].
    states: Vec<SiteState>,
    columns: Vec<u8>,
    corrections: Vec<(usize, u64)>,
    summary: SummaryBuilder,
    /// How many words have been dealt with.
    done: usize,
}

impl WordWriter {
    /// Deals with one turn of each pass. `words` are the whole chunk's.
    #[inline(never)]
    fn add(&mut self, runs: &[PreparedRun], passes: &[RunId], words: &[u64]) {
        let Self { states, columns, corrections, summary, .. } = self;
        let (states, columns) = (&mut states[..], &mut columns[..]);
        let mut done = self.done;
        for pass in passes {
            let run = &runs[pass.index()];
            let own = &words[done..][..run.word_count];
            if !run.has_its_constants(&words[done..]) {
                correct_constants(run, own, done, corrections, summary);
            }
            let mut variables = run.variables.iter();
            while let Some((index, amount)) = store(&mut variables, own, states, columns, summary) {
                corrections.push((done + index as usize, amount));
            }
            if !run.irregular.is_empty() {
                summarize_irregular(run, own, summary);
            }
            if let Some(last) = own.last() {
                states[Site::PREVIOUS.index()].latest = *last;
            }
            done += own.len();
        }
        self.done = done;
    }
}

/// Stores a pass's variables, up to one that needs a correction. Gives its index in the run, and the amount.
#[inline(always)]
fn store(
    variables: &mut std::slice::Iter<Variable>,
    words: &[u64],
    states: &mut [SiteState],
    columns: &mut [u8],
    summary: &mut SummaryBuilder,
) -> Option<(u32, u64)> {
    variables.find_map(|variable| {
        let word = words[variable.index as usize];
        summary.mark(word, variable.is_write);
        let rest = word.wrapping_sub(states[variable.base.index()].latest).wrapping_sub(variable.lowest);
        let state = &mut states[variable.site.index()];
        state.latest = word;
        if variable.width > 0 {
            let cursor = state.cursor as usize;
            columns[cursor..cursor + SPARE_BYTES].copy_from_slice(&(rest >> variable.shift).to_le_bytes());
            state.cursor += u32::from(variable.width);
        }
        (rest & variable.outside != 0).then_some((variable.index, rest & variable.outside))
    })
}

/// `first` is the index in the chunk of the pass's first word.
#[cold]
fn correct_constants(
    run: &PreparedRun,
    words: &[u64],
    first: usize,
    corrections: &mut Vec<(usize, u64)>,
    summary: &mut SummaryBuilder,
) {
    let expected = run.constants.iter().flat_map(|constants| constants.values.iter().zip(constants.masks));
    for (index, (&word, (&value, mask))) in words.iter().zip(expected).enumerate() {
        if (word ^ value) & mask != 0 {
            corrections.push((first + index, word.wrapping_sub(value)));
            // This is too rare to repay keeping the kind of each constant word.
            summary.mark(word, false);
            summary.mark(word, true);
        }
    }
}

#[inline(never)]
fn summarize_irregular(run: &PreparedRun, words: &[u64], summary: &mut SummaryBuilder) {
    for (index, operand) in &run.irregular {
        operand.accesses(&words[*index..]).for_each(|access| summary.add(&access));
    }
}
