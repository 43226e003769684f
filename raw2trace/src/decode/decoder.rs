//! Takes a batch through scanning and walking, one PSB period after another.

use ptrec_trace::GapCause;

use super::cache::{BlockCache, TABLE_LIMIT};
use super::follower::Follower;
use super::inputs::DecodeInputs;
use super::libipt::Libipt;
use super::memo::Memo;
use super::path::{DecodedPath, PathBuilder};
use super::scan::{GuestPackets, ScannedPeriod};
use super::{verify, walk};
use crate::source::Batch;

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
}

impl<'s> BatchDecoder<'s> {
    pub fn new(inputs: DecodeInputs<'s>, settings: DecoderSettings) -> Self {
        Self {
            inputs,
            settings,
            cache: BlockCache::new(inputs.memory, &inputs.kernels.host),
            path: PathBuilder::default(),
            scanned: ScannedPeriod::default(),
            memo: Memo::default(),
            libipt: Libipt::default(),
        }
    }

    /// What cannot be decoded becomes a gap in the path. The only error is a difference between the decoders.
    pub fn decode(&mut self, batch: &Batch) -> anyhow::Result<DecodedPath> {
        // Half of the epochs are kept in reserve, because one batch may use many.
        let is_out_of_epochs = self.cache.epochs_used() > Memo::LAST_EPOCH / 2;
        if self.cache.is_full() || is_out_of_epochs || self.path.runs.ends.len() > TABLE_LIMIT {
            *self = Self::new(self.inputs, self.settings);
        }
        let path = self.decode_with(batch, self.settings.kind);
        if self.settings.verify {
            let owner = self.inputs.streams[batch.stream].owner;
            match self.settings.kind {
                DecoderKind::Fast => {
                    verify::compare(&path, &self.decode_with(batch, DecoderKind::Libipt), owner, batch)?
                }
                DecoderKind::Libipt => {
                    verify::compare(&self.decode_with(batch, DecoderKind::Fast), &path, owner, batch)?
                }
            }
        }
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

    fn decode_with(&mut self, batch: &Batch, kind: DecoderKind) -> DecodedPath {
        let guest_packets = if self.inputs.has_guests() { GuestPackets::Keep } else { GuestPackets::Drop };
        // A guess at the number of passes, so that the list seldom has to grow.
        self.path.passes.reserve(batch.length + batch.length / 2);
        self.scanned.annotations.clear();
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
            match kind {
                DecoderKind::Fast => walk::walk(&mut follower, &mut self.memo),
                DecoderKind::Libipt => {
                    self.libipt.walk(&mut follower, &batch.bytes[period.clone()], period.start)
                }
            }
        }
        follower.path.exit(follower.address());
        follower.catch_up(usize::MAX);
        self.path.finish(&self.cache.blocks)
    }
}

fn has_contradiction(path: &DecodedPath) -> bool {
    path.gaps().any(|gap| matches!(gap.cause, GapCause::Mismatch | GapCause::BadPacket))
}
