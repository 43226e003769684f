//! Takes a batch through scanning and walking, one PSB period after another.

use std::ops::Range;
use std::sync::Arc;

use ptrec_raw::Pid;
use ptrec_trace::GapCause;

use super::body::Bodies;
use super::cache::BlockCache;
use super::follower::Follower;
use super::inputs::DecodeInputs;
use super::libipt::Libipt;
use super::memo::Memo;
use super::path::{DecodedPath, PathBuilder};
use super::scan::{GuestPackets, ScannedPeriod};
use super::{verify, walk};
use crate::source::{Batch, StreamOwner};

/// A worker empties its tables when one has more entries, at some 100 bytes for each. That bounds its memory, and costs
/// finding the blocks again. It leaves room for one more batch before a table of ids has to double.
const LARGE_TABLE: usize = 3 << 17;
/// Tables up to this size stay in the CPU's caches, and so are kept for the next process, which may be a fork.
const SMALL_TABLE: usize = 1 << 14;

/// Which decoder finds the path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DecoderKind {
    /// ptrec's own
    #[default]
    Fast,
    /// Intel's reference decoder
    Libipt,
}

#[derive(Clone, Copy, Debug)]
pub struct DecoderSettings {
    pub kind: DecoderKind,
    /// Whether to run the other decoder too, and fail if they differ.
    pub verify: bool,
}

/// One worker's decoder. What it keeps from batch to batch makes it faster, and never changes a result.
pub struct BatchDecoder<'s> {
    inputs: DecodeInputs<'s>,
    settings: DecoderSettings,
    cache: BlockCache<'s>,
    path: PathBuilder,
    scanned: ScannedPeriod,
    memo: Memo,
    libipt: Libipt,
    /// The process of the latest batch, if the batches come one thread after another.
    process: Option<Pid>,
}

impl<'s> BatchDecoder<'s> {
    pub fn new(inputs: DecodeInputs<'s>, bodies: Arc<Bodies>, settings: DecoderSettings) -> Self {
        Self {
            inputs,
            settings,
            cache: BlockCache::new(inputs.memory, &inputs.kernels.host, bodies),
            path: PathBuilder::default(),
            scanned: ScannedPeriod::default(),
            memo: Memo::default(),
            libipt: Libipt::default(),
            process: None,
        }
    }

    /// What cannot be decoded becomes a gap in the path. The only error is a difference between the decoders.
    pub fn decode(&mut self, batch: &Batch) -> anyhow::Result<DecodedPath> {
        self.drop_old_tables(batch);
        let path = if self.settings.verify {
            self.decode_and_verify(batch)?
        } else {
            self.decode_with(batch, self.settings.kind)
        };
        // libipt knows the errata of each CPU, and most of them look like contradictions to us.
        if cfg!(feature = "libipt")
            && self.settings.kind == DecoderKind::Fast
            && self.inputs.capabilities.errata_of.is_some()
            && has_contradiction(&path)
        {
            let second = self.decode_with(batch, DecoderKind::Libipt);
            if !has_contradiction(&second) {
                return Ok(second);
            }
        }
        Ok(path)
    }

    fn drop_old_tables(&mut self, batch: &Batch) {
        // Half of the epochs are kept in reserve, because one batch may use many.
        if self.cache.epochs_used() > Memo::LAST_EPOCH / 2 {
            *self = Self::new(self.inputs, Arc::clone(&self.cache.bodies), self.settings);
        }
        let process = match self.inputs.streams[batch.stream].owner {
            StreamOwner::Thread(pid, _) if !self.inputs.capabilities.has_turns => Some(pid),
            _ => None,
        };
        let is_same_process = std::mem::replace(&mut self.process, process) == process;
        if self.cache.size() > if is_same_process { LARGE_TABLE } else { SMALL_TABLE } {
            self.cache.clear();
        }
    }

    fn decode_and_verify(&mut self, batch: &Batch) -> anyhow::Result<DecodedPath> {
        let wants_ours = self.settings.kind == DecoderKind::Fast;
        let ours = match wants_ours.then(|| self.decode_and_confirm(batch, &batch.bytes)) {
            Some((ours, true)) => return Ok(ours),
            Some((ours, false)) => ours,
            None => self.decode_with(batch, DecoderKind::Fast),
        };
        let theirs = self.decode_with(batch, DecoderKind::Libipt);
        verify::compare(&ours, &theirs, &self.cache.bodies, self.inputs.streams[batch.stream].owner, batch)?;
        Ok(if wants_ours { ours } else { theirs })
    }

    /// Gives our decoder's path, and whether libipt is sure to find the same in `packets`, which stand for the batch's.
    pub(super) fn decode_and_confirm(&mut self, batch: &Batch, packets: &[u8]) -> (DecodedPath, bool) {
        let mut is_confirmed = true;
        let path = self.decode_periods(batch, |follower, memo, libipt, period| {
            walk::walk(follower, memo);
            is_confirmed = is_confirmed && libipt.confirms(follower, &packets[period]);
        });
        (path, is_confirmed)
    }

    fn decode_with(&mut self, batch: &Batch, kind: DecoderKind) -> DecodedPath {
        self.decode_periods(batch, |follower, memo, libipt, period| match kind {
            DecoderKind::Fast => walk::walk(follower, memo),
            DecoderKind::Libipt => libipt.walk(follower, &batch.bytes[period.clone()], period.start),
        })
    }

    /// Scans each period, and lets `walk` find the path through it.
    fn decode_periods(
        &mut self,
        batch: &Batch,
        mut walk: impl FnMut(&mut Follower, &mut Memo, &mut Libipt, Range<usize>),
    ) -> DecodedPath {
        let guest_packets = if self.inputs.has_guests() { GuestPackets::Keep } else { GuestPackets::Drop };
        // A guess at the number of passes, so that the list seldom has to grow.
        self.path.passes.reserve(batch.length + batch.length / 2);
        self.scanned.annotations.clear();
        self.cache.end_epochs();
        self.memo.begin_batch();
        let mut follower =
            Follower::new(self.inputs, &mut self.cache, &mut self.path, &mut self.scanned, batch);
        let mut clock = batch.clock.clone();
        for period in batch.periods() {
            follower.catch_up(period.start);
            follower.scanned.scan(
                &batch.bytes,
                period.clone(),
                &mut follower.cache.ips,
                &mut clock,
                guest_packets,
            );
            follower.begin_period(period.start);
            walk(&mut follower, &mut self.memo, &mut self.libipt, period);
        }
        follower.path.exit(follower.address());
        follower.catch_up(usize::MAX);
        self.path.finish(&self.cache.blocks)
    }
}

fn has_contradiction(path: &DecodedPath) -> bool {
    path.gaps().any(|gap| matches!(gap.cause, GapCause::Mismatch | GapCause::BadPacket))
}
