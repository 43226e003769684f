//! How many of the selected instructions ran only for the recorder.

use anyhow::Result;
use ptrec_trace::ChunkInfo;

use crate::filter::TraceFilter;
use crate::parallel::in_batches;
use crate::{Analyzer, Needs, Selection, Space, Stretch, ThreadContext, walk};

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

    pub fn of(selection: &Selection) -> Result<Self> {
        Ok(match recorder_instructions(selection)? {
            0 => Self::default(),
            instructions => Self::new(instructions, selection.counts()?.total()),
        })
    }
}

#[derive(Default)]
struct Counter(u64);

impl Analyzer for Counter {
    fn instructions(&mut self, stretch: &Stretch, context: &ThreadContext) -> Result<()> {
        if context.is_in_recorder() {
            self.0 += stretch.instruction_count();
        }
        Ok(())
    }
}

pub(crate) fn recorder_instructions(selection: &Selection) -> Result<u64> {
    let filter = &selection.filter;
    let chunks = filter.threads().flat_map(|thread| walk::chunks(filter, thread, Needs::Markers));
    let with_kernel_code: Vec<&ChunkInfo> = chunks.filter(|chunk| chunk.kernel_instructions > 0).collect();
    if with_kernel_code.is_empty() || filter.code.space == Space::User || filter.context.omits_recorder {
        return Ok(0);
    }
    let mut sum = 0;
    let mut add = |count| {
        sum += count;
        Ok(())
    };
    if filter.code.named.is_some() {
        selection.analyze(Needs::Chunks, |_| Ok(Counter::default()), |Counter(count)| add(count))?;
    } else {
        in_batches(&with_kernel_code, |chunk| count_between_markers(filter, chunk), add)?;
    }
    Ok(sum)
}

/// Unless code is selected by name, the markers' positions give the count, and they are much quicker to read.
fn count_between_markers(filter: &TraceFilter, chunk: &ChunkInfo) -> Result<u64> {
    let window = filter.windows.of(chunk.thread);
    let selected = |context: &ThreadContext, start: u64, end: u64| {
        let counts = context.is_in_recorder() && filter.context.accepts_instructions(context);
        if counts { end.min(window.end).saturating_sub(start.max(window.start)) } else { 0 }
    };
    let mut context = ThreadContext::new(&filter.trace.threads()[chunk.thread.index()], None);
    context.begin(&chunk.start, chunk.first_instruction);
    let markers = filter.trace.markers(chunk)?;
    let mut reached = chunk.first_instruction;
    let mut count = 0;
    for (index, marker) in markers.iter().enumerate() {
        count += selected(&context, reached, marker.position);
        reached = marker.position;
        context.before_marker(marker, &markers[index + 1..]);
        context.after_marker(marker);
    }
    Ok(count + selected(&context, reached, chunk.range().end))
}
