//! Decodes a chunk's address words.
//!
//! Everything is checked before the first word, so that reading cannot fail. Each run is then prepared once. A pass
//! copies its run's *template*, which has each word's offset, and goes through only those words that need more.

use std::ops::Range;

use super::sites::{Batches, Passes, RunWord, Sites};
use crate::error::{Parsed, require};
use crate::operand::OperandTable;
use crate::section::{Kind, Section};
use crate::stored::addresses::{Corrections, Prediction, Predictions, Site};
use crate::{Chunk, RunId};

const BAD_WORDS: &str = "a chunk's addresses contradict its instructions";

/// Gives a chunk's address words, a few passes at a time.
pub struct WordReader<'c> {
    sites: Sites<'c>,
    batches: Batches,
    runs: Vec<PreparedRun>,
    /// By [`Site`].
    states: Vec<SiteState>,
    /// The section's content, and then as many zeros as let a whole word be read anywhere in it.
    content: Vec<u8>,
    /// Each correction that is still to come, with the index of its word. The next is the last.
    corrections: Vec<(usize, u64)>,
    /// How many words have been given.
    given: usize,
}

struct PreparedRun {
    template: Box<[u64]>,
    variables: Box<[Variable]>,
}

/// A word of a run that is not constant.
struct Variable {
    /// Its index in the run.
    index: u32,
    site: Site,
    base: Site,
    width: u8,
    shift: u8,
    /// The bits that its column supplies.
    field: u64,
}

#[derive(Clone, Copy, Default)]
struct SiteState {
    latest: u64,
    /// Where the next number of its column is in the content.
    cursor: u32,
}

impl PreparedRun {
    fn new(words: &[RunWord]) -> Self {
        let variable = |(word, index): (&RunWord, u32)| {
            let Prediction { base, width, shift, .. } = word.prediction;
            Variable { index, site: word.site, base, width, shift, field: word.prediction.field() }
        };
        Self {
            template: words.iter().map(|word| word.prediction.lowest()).collect(),
            variables: words.iter().zip(0..).filter(|(word, _)| !word.is_constant).map(variable).collect(),
        }
    }
}

impl<'c> WordReader<'c> {
    /// `section` is `None` for a chunk without instructions.
    pub(crate) fn new(chunk: &'c Chunk, operands: &OperandTable, section: Option<Section>) -> Parsed<Self> {
        let runs = chunk.runs().iter().map(|run| chunk.steps(run));
        let passes = Passes { runs: &chunk.passes, repeats: &chunk.repeats };
        let words_of = |block| operands.word_count(chunk.code.block_ids(block));
        let sites = Sites::new(runs, passes, words_of).ok_or(BAD_WORDS)?;
        let (batches, runs, states, content, corrections) = Default::default();
        let mut reader = Self { sites, batches, runs, states, content, corrections, given: 0 };
        if let Some(section) = section {
            reader.parse(&section)?;
        }
        Ok(reader)
    }

    fn parse(&mut self, section: &Section) -> Parsed<()> {
        let sites = &self.sites;
        require(sites.words_in_runs <= section.most_entries(), BAD_WORDS)?;
        let mut content = section.content_with_room(Kind::WORDS, size_of::<u64>())?;
        let mut rest = content.as_slice();
        let predictions = Predictions::take(&mut rest, sites.end())?;
        self.corrections = Corrections::take(&mut rest, sites.word_count)?;
        self.corrections.reverse();

        self.states = vec![SiteState::default(); predictions.len()];
        let mut cursor = content.len() - rest.len();
        for (site, count) in sites.counts() {
            self.states[site.index()].cursor = cursor as u32;
            cursor += usize::from(predictions[site.index()].width) * count;
        }
        require(cursor <= content.len(), BAD_WORDS)?;
        content.extend([0; size_of::<u64>()]);
        self.content = content;
        sites.for_each_run(&predictions, |words| self.runs.push(PreparedRun::new(words)));
        Ok(())
    }

    /// How many words the chunk has.
    pub fn word_count(&self) -> usize {
        self.sites.word_count
    }

    /// Appends the words of the next few passes, with all their turns, and gives the indexes of those passes.
    /// A pass that has several turns comes alone.
    pub fn next_passes(&mut self, words: &mut Vec<u64>) -> Option<Range<usize>> {
        let batch = self.batches.next(&self.sites)?;
        let passes = &self.sites.passes.runs[batch.passes.clone()];
        for _ in 0..batch.turns {
            self.decode(passes, words);
        }
        Some(batch.passes)
    }

    /// Appends the words of one turn of each pass.
    #[inline(never)]
    fn decode(&mut self, passes: &[RunId], words: &mut Vec<u64>) {
        let (runs, states, content) = (&self.runs[..], &mut self.states[..], &self.content[..]);
        let mut given = self.given;
        for pass in passes {
            let run = &runs[pass.index()];
            let start = words.len();
            words.extend_from_slice(&run.template);
            let own = &mut words[start..];
            while let Some((index, amount)) = self.corrections.pop_if(|(index, _)| *index < given + own.len())
            {
                own[index - given] = own[index - given].wrapping_add(amount);
            }
            given += own.len();
            add_variables(&run.variables, own, states, content);
            if let Some(last) = own.last() {
                states[Site::PREVIOUS.index()].latest = *last;
            }
        }
        self.given = given;
    }
}

#[inline(always)]
fn add_variables(variables: &[Variable], words: &mut [u64], states: &mut [SiteState], content: &[u8]) {
    for variable in variables {
        let word = &mut words[variable.index as usize];
        let mut sum = word.wrapping_add(states[variable.base.index()].latest);
        let state = &mut states[variable.site.index()];
        if variable.width > 0 {
            let cursor = state.cursor as usize;
            let bytes = content[cursor..cursor + size_of::<u64>()].try_into().expect("it is a word long");
            sum = sum.wrapping_add((u64::from_le_bytes(bytes) << variable.shift) & variable.field);
            state.cursor += u32::from(variable.width);
        }
        (*word, state.latest) = (sum, sum);
    }
}
