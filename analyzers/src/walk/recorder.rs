//! How many of the selected instructions ran only for the recorder.

use anyhow::Result;
use ptrec_trace::ChunkInfo;

use super::{Analyzer, Needs, Place, Stretch, in_batches};
use crate::Selection;
use crate::select::Space;

/// The recorder's part of the instructions that a report counts.
#[derive(Clone, Copy, Default)]
pub(crate) struct RecorderShare {
    pub instructions: u64,
    /// From 0 to 1.
    pub share: f64,
}

impl RecorderShare {
    pub fn new(instructions: u64, total: u64) -> Self {
        Self { instructions, share: instructions as f64 / total.max(1) as f64 }
    }
}

#[derive(Default)]
struct Counter(u64);

impl Analyzer for Counter {
    fn instructions(&mut self, stretch: &Stretch, place: &Place) -> Result<()> {
        if place.is_in_recorder() {
            self.0 += stretch.numbers().end - stretch.numbers().start;
        }
        Ok(())
    }
}

impl Selection<'_> {
    pub(crate) fn recorder_share(&self) -> Result<RecorderShare> {
        Ok(match self.recorder_instructions()? {
            0 => RecorderShare::default(),
            instructions => RecorderShare::new(instructions, self.counts()?.total()),
        })
    }

    pub(crate) fn recorder_instructions(&self) -> Result<u64> {
        let chunks = self.threads().flat_map(|thread| self.chunks_to_walk(thread, Needs::Markers));
        let with_kernel_code: Vec<&ChunkInfo> =
            chunks.filter(|chunk| chunk.kernel_instructions > 0).collect();
        if with_kernel_code.is_empty() || self.space == Space::User || self.context.omits_recorder {
            return Ok(0);
        }
        let mut sum = 0;
        let mut add = |count| {
            sum += count;
            Ok(())
        };
        if self.code.is_some() {
            self.analyze(Needs::Chunks, |_| Ok(Counter::default()), |Counter(count)| add(count))?;
        } else {
            in_batches(&with_kernel_code, |chunk| self.count_between_markers(chunk), add)?;
        }
        Ok(sum)
    }

    /// Unless code is selected by name, the markers say all, and they are much quicker to read.
    fn count_between_markers(&self, chunk: &ChunkInfo) -> Result<u64> {
        let window = self.window(chunk.thread);
        let selected = |place: &Place, start: u64, end: u64| {
            let counts = place.is_in_recorder() && self.context.accepts_instructions(place);
            if counts { end.min(window.end).saturating_sub(start.max(window.start)) } else { 0 }
        };
        let mut place = Place::new(&self.trace().threads()[chunk.thread.index()], None);
        place.begin(&chunk.start, chunk.first_instruction);
        let markers = self.trace().markers(chunk)?;
        let mut reached = chunk.first_instruction;
        let mut count = 0;
        for (index, marker) in markers.iter().enumerate() {
            count += selected(&place, reached, marker.position);
            reached = marker.position;
            place.reach(marker, &markers[index + 1..]);
            place.leave(marker);
        }
        Ok(count + selected(&place, reached, chunk.range().end))
    }
}
