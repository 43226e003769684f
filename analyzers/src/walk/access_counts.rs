//! How many reads and writes a selection has.
//!
//! Each chunk's summary has its totals. So only the chunks that a window cuts are walked, unless a selector chooses
//! by code or by context.

use anyhow::Result;
use ptrec_trace::{AccessKind, ChunkInfo};

use super::analyzer::{Analyzer, Needs};
use super::stretch::Stretch;
use super::words::WordBuffers;
use crate::context::ThreadContext;
use crate::filter::TraceFilter;
use crate::parallel::{Progress, in_batches};

/// Accesses whose addresses were lost are not counted.
#[derive(Clone, Copy, Default)]
pub(crate) struct AccessCounts {
    pub reads: u64,
    pub writes: u64,
}

impl AccessCounts {
    /// `None` if the trace has no accesses.
    pub fn of(filter: &TraceFilter) -> Result<Option<Self>> {
        if !filter.trace.has_accesses() {
            return Ok(None);
        }
        let mut total = Self::default();
        let add = |part: Self| {
            total.reads += part.reads;
            total.writes += part.writes;
            Ok(())
        };
        if filter.threads().all(|thread| filter.accepts_whole_window(thread.id)) {
            let chunks = filter.threads().flat_map(|thread| super::chunks(filter, thread, Needs::Chunks));
            in_batches(&Vec::from_iter(chunks), |chunk| Self::in_window(filter, chunk), add)?;
        } else {
            super::in_parallel(filter, Needs::Chunks, |_| Ok(Self::default()), add)?;
        }
        Ok(Some(total))
    }

    pub fn count(&mut self, kind: AccessKind) {
        self.reads += u64::from(kind == AccessKind::Read);
        self.writes += u64::from(kind == AccessKind::Write);
    }

    fn in_window<'t>(filter: &TraceFilter<'t>, chunk: &'t ChunkInfo) -> Result<Self> {
        let window = filter.windows.of(chunk.thread);
        if window.start <= chunk.range().start && chunk.range().end <= window.end {
            let summary = filter.trace.access_summary(chunk)?.unwrap_or_default();
            return Ok(Self { reads: summary.reads, writes: summary.writes });
        }
        let mut counts = Self::default();
        let thread = &filter.trace.threads()[chunk.thread.index()];
        let chunks = std::slice::from_ref(chunk);
        super::walk(
            filter,
            thread,
            chunks,
            Needs::Chunks,
            &mut counts,
            &Progress::HIDDEN,
            &WordBuffers::default(),
        )?;
        Ok(counts)
    }
}

impl Analyzer for AccessCounts {
    fn instructions(&mut self, stretch: &Stretch, _: &ThreadContext) -> Result<()> {
        stretch.for_each_access(|access| self.count(access.kind));
        Ok(())
    }

    fn wants_accesses(&self) -> bool {
        true
    }
}
