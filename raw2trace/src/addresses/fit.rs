//! Decides which passes of a path get which words.
//!
//! | A period has | Its instructions get |
//! |---|---|
//! | as many words as they need | those |
//! | a gap, or the end of a stream that was cut short | before that point the first words, and after it none, since nothing says how many the missing instructions had |
//! | too few words, and a later piece may have had the rest | none |
//! | any other number | none, and that is a [`Miscount`] |

use std::ops::Range;

use ptrec_raw::{Address, EventKind, StreamOffset};

use super::expand::RecordedPeriod;
use super::needs::Needs;
use crate::decode::{Bodies, DecodedPath, Note, NoteKind, PeriodStart};
use crate::source::{Batch, BatchEnd};

/// Each stretch becomes a chunk with tables of its own. So once a batch has this many, the rest of it gets no words.
const MOST_STRETCHES: usize = 256;

/// Consecutive passes, which all have their words or all lack them.
pub struct Stretch {
    /// The index after its last pass.
    pub end: usize,
    pub fit: Fit,
}

pub enum Fit {
    /// These of the batch's words.
    Words(Range<usize>),
    Lost(Option<Miscount>),
}

/// A period whose words contradict its packets, though nothing was lost of either.
#[derive(Clone, Copy, Debug)]
pub struct Miscount {
    /// Its first instruction.
    pub address: Option<Address>,
    pub psb: StreamOffset,
    pub needed: u64,
    pub recorded: u64,
}

/// Divides all of a path's passes into stretches, none of them empty.
pub fn fit(batch: &Batch, path: &DecodedPath, bodies: &Bodies, recorded: &[RecordedPeriod]) -> Vec<Stretch> {
    let needs = Needs::of(path, bodies);
    let mut stretches = Stretches::default();
    for (index, &PeriodStart { psb, pass: start, note }) in path.periods.iter().enumerate() {
        let next = path.periods.get(index + 1);
        let end = next.map_or(path.passes.len(), |next| next.pass);
        let found = recorded.binary_search_by_key(&psb, |it| it.psb).ok().map(|index| &recorded[index]);
        let words = found.map_or(0..0, |period| period.words.clone());
        let (needed, count) = (needs.of_passes(start..end), words.len() as u64);
        if needed == Some(count) {
            stretches.add(end, Fit::Words(words));
            continue;
        }
        let notes = &path.notes[note..next.map_or(path.notes.len(), |next| next.note)];
        let gap = notes.iter().find(|note| is_gap(note)).map(|note| note.pass);
        if let Some(gap) = gap.or((next.is_none() && is_cut_short(batch)).then_some(end)) {
            let first_words = |passes| match needs.of_passes(passes) {
                Some(needed) if needed <= count => Fit::Words(words.start..words.start + needed as usize),
                _ => Fit::Lost(None),
            };
            stretches.add(gap, first_words(start..gap));
            stretches.add(
                end,
                if needs.of_passes(gap..end) == Some(0) { Fit::Words(0..0) } else { Fit::Lost(None) },
            );
            continue;
        }
        let is_whole = found.is_some_and(|period| period.is_whole);
        let miscount = needed.filter(|&needed| needed < count || is_whole).map(|needed| {
            let first_block = path.passes[start..end].first().and_then(|run| path.blocks_of(*run).next());
            Miscount { address: first_block.map(|block| block.address), psb, needed, recorded: count }
        });
        stretches.add(end, Fit::Lost(miscount));
    }
    stretches.0
}

fn is_gap(note: &Note) -> bool {
    match &note.kind {
        NoteKind::Gap(_) => true,
        NoteKind::Event(event) => matches!(event.kind, EventKind::Gap { .. }),
        _ => false,
    }
}

/// Whether packets may be missing after the batch's last. Words are written first, so theirs may be there.
fn is_cut_short(batch: &Batch) -> bool {
    match batch.end {
        BatchEnd::Continues => false,
        BatchEnd::Lost | BatchEnd::Damaged => true,
        BatchEnd::Last => !batch
            .anchored
            .last()
            .is_some_and(|event| matches!(event.kind, EventKind::Exit | EventKind::Detach)),
    }
}

#[derive(Default)]
struct Stretches(Vec<Stretch>);

impl Stretches {
    /// Adds the passes up to `end`, to the last stretch if they can join it.
    fn add(&mut self, end: usize, mut fit: Fit) {
        if end == self.0.last().map_or(0, |last| last.end) {
            return;
        }
        if self.0.len() >= MOST_STRETCHES && matches!(fit, Fit::Words(_)) {
            fit = Fit::Lost(None);
        }
        let Some(last) = self.0.last_mut() else { return self.0.push(Stretch { end, fit }) };
        match (&mut last.fit, fit) {
            (_, Fit::Words(more)) if more.is_empty() => {}
            (Fit::Words(words), Fit::Words(more)) if words.end == more.start => words.end = more.end,
            (Fit::Lost(first), Fit::Lost(miscount)) => *first = first.or(miscount),
            (_, fit) => return self.0.push(Stretch { end, fit }),
        }
        last.end = end;
    }
}
