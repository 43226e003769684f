//! What a trace holds, for the closing message.

use std::collections::{BTreeMap, BTreeSet};

use ptrec_trace::MarkerKind;
use ptrec_trace::write::ChunkDraft;

use crate::decode::GuestContext;

/// A guest has a page table for each of its processes, so only this many are shown.
const MOST_LISTED_PAGE_TABLES: usize = 16;

#[derive(Default)]
pub struct Totals {
    pub threads: usize,
    pub instructions: u64,
    /// How many gaps there are, by the phrase for their cause.
    pub gaps: BTreeMap<String, u64>,
    pub has_unknown_instructions: bool,
    pub lacks_code: bool,
    pub guests: BTreeSet<GuestContext>,
}

impl Totals {
    pub fn add(&mut self, chunk: &ChunkDraft) {
        self.instructions = self.instructions.saturating_add(chunk.instructions);
        for marker in &chunk.markers {
            if let MarkerKind::Gap(gap) = &marker.kind {
                *self.gaps.entry(gap.cause.to_string()).or_default() += 1;
            }
        }
    }

    /// A line for each virtual CPU that the packets name, with its address spaces.
    pub fn describe_guests(&self) -> Vec<String> {
        let describe = |spaces: &[&GuestContext]| {
            let listed = spaces.iter().take(MOST_LISTED_PAGE_TABLES);
            let listed: String = listed.map(|it| format!(" {:#x}", it.page_table)).collect();
            let more = if spaces.len() > MOST_LISTED_PAGE_TABLES { " ..." } else { "" };
            format!("VMCS {:#x}; address spaces: {} (CR3{listed}{more})", spaces[0].vmcs, spaces.len())
        };
        let guests = Vec::from_iter(&self.guests);
        guests.chunk_by(|one, other| one.vmcs == other.vmcs).map(describe).collect()
    }
}
