//! How a trace's threads end, which shows whether a limit on the recording was reached.

use crate::{GapCause, MarkerKind, Result, Trace};

/// Why threads ran on after their recording had ended.
#[derive(Default)]
pub(super) struct Endings {
    /// A thread was let go on purpose: no gap stands at its end.
    pub on_purpose: bool,
    /// A thread was let go because the recording had reached `--max-size`.
    pub at_size_limit: bool,
}

impl Endings {
    pub fn of(trace: &Trace) -> Result<Self> {
        let mut endings = Self::default();
        for thread in trace.threads() {
            let Some(chunk) = trace.chunks_of(thread.id).last() else { continue };
            let markers = trace.markers(chunk)?;
            if markers.last().is_none_or(|last| last.kind != MarkerKind::ThreadEnd { exited: false }) {
                continue;
            }
            let gap_at_end = markers.iter().find_map(|marker| match &marker.kind {
                MarkerKind::Gap(gap) if marker.position == thread.instructions => Some(gap),
                _ => None,
            });
            match gap_at_end {
                None => endings.on_purpose = true,
                Some(gap) => endings.at_size_limit |= gap.cause == GapCause::SizeLimit,
            }
        }
        Ok(endings)
    }
}
