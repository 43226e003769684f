//! One thread's matches, by the instruction at which they begin.

use std::ops::Range;

use ptrec_trace::{InstructionId, MachineId, Pid, ThreadId};
use rustc_hash::FxHashMap;

use crate::ThreadContext;

/// The matches that begin at one instruction of one process.
pub(super) struct MatchSite {
    pub machine: MachineId,
    pub pid: Pid,
    pub instruction: InstructionId,
    pub count: u64,
    /// The first match's thread, the name that it had, and the match's instructions.
    pub thread: ThreadId,
    pub comm: String,
    pub numbers: Range<u64>,
}

/// An instruction at which a match may begin, as an index into [`Sites`].
#[derive(Clone, Copy, Default)]
pub(super) struct SiteId(u32);

/// The counts lie apart from the rest, since a search touches nothing else once a site has matched.
#[derive(Default)]
pub(super) struct Sites {
    ids: FxHashMap<InstructionId, SiteId>,
    counts: Vec<u64>,
    /// Each site's instruction, and what is known of it once it has matched.
    details: Vec<(InstructionId, Option<MatchSite>)>,
}

impl Sites {
    pub fn id(&mut self, instruction: InstructionId) -> SiteId {
        *self.ids.entry(instruction).or_insert_with(|| {
            self.counts.push(0);
            self.details.push((instruction, None));
            SiteId(self.counts.len() as u32 - 1)
        })
    }

    /// Counts a match of these instructions. A site's first match must come here.
    #[inline(always)]
    pub fn add(&mut self, site: SiteId, numbers: Range<u64>, context: &ThreadContext) {
        let count = &mut self.counts[site.0 as usize];
        *count += 1;
        if *count == 1 {
            self.describe(site, numbers, context);
        }
    }

    /// Counts further matches at a site.
    pub fn add_more(&mut self, site: SiteId, count: u64) {
        self.counts[site.0 as usize] += count;
    }

    #[cold]
    fn describe(&mut self, site: SiteId, numbers: Range<u64>, context: &ThreadContext) {
        let (instruction, first) = &mut self.details[site.0 as usize];
        *first = Some(MatchSite {
            machine: context.machine,
            pid: context.thread.pid,
            instruction: *instruction,
            count: 0,
            thread: context.thread.id,
            comm: context.name.clone(),
            numbers,
        });
    }

    /// Those that have matched, in the order of their first matches.
    pub fn into_matched(self) -> Vec<MatchSite> {
        let with_count = |((_, site), count): ((_, Option<_>), _)| Some(MatchSite { count, ..site? });
        let mut sites: Vec<_> = self.details.into_iter().zip(self.counts).filter_map(with_count).collect();
        sites.sort_by_key(|site| site.numbers.start);
        sites
    }
}
