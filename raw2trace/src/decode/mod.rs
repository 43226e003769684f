//! Turns a piece of packets into the path that the thread took.

mod block;
mod clock;
mod code;
mod follower;
#[cfg_attr(not(feature = "libipt"), path = "libipt/absent.rs")]
mod libipt;
mod memo;
mod path;
mod places;
mod scan;
mod verify;
mod walk;

pub use block::Block;
pub use path::{Note, NoteKind, Path};
use ptrec_raw::packet::{PSB, find_psb};
use ptrec_trace::GapCause;

use self::clock::PacketClock;
use self::code::Code;
use self::follower::Follower;
use self::memo::Memo;
use self::path::PathBuilder;
use self::scan::Tokens;
use crate::source::{Piece, Source};

/// A worker forgets all that it knows when its tables have this many entries, which bounds its memory.
const TABLE_LIMIT: usize = 1 << 19;

/// Which decoder finds the path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum DecoderKind {
    /// ptrec's own
    #[default]
    Fast,
    /// Intel's reference decoder
    Libipt,
}

/// One worker's decoder. What it has learnt makes it faster, and never changes a result.
pub struct Decoder<'s> {
    code: Code<'s>,
    path: PathBuilder,
    tokens: Tokens,
    memo: Memo,
    libipt: libipt::Libipt,
}

impl<'s> Decoder<'s> {
    pub fn new(source: &'s Source) -> Self {
        let (path, tokens, memo, libipt) = Default::default();
        Self { code: Code::new(source), path, tokens, memo, libipt }
    }

    pub fn decode(&mut self, piece: &Piece, kind: DecoderKind, verify: bool) -> anyhow::Result<Path> {
        let largest = self.code.places.count().max(self.code.blocks.len()).max(self.path.runs.ends.len());
        if largest > TABLE_LIMIT || self.code.epoch > Memo::LAST_EPOCH / 2 {
            *self = Self::new(self.code.source);
        }
        let path = self.decode_with(piece, kind);
        if verify {
            let other = self.decode_with(
                piece,
                if kind == DecoderKind::Fast { DecoderKind::Libipt } else { DecoderKind::Fast },
            );
            let (fast, libipt) = if kind == DecoderKind::Fast { (&path, &other) } else { (&other, &path) };
            verify::compare(fast, libipt, self.code.source, piece)?;
        }
        // libipt knows the errata of each CPU, which look like contradictions to us.
        let contradictions = |path: &Path| {
            path.gaps().filter(|gap| matches!(gap.cause, GapCause::Mismatch | GapCause::BadPacket)).count()
        };
        if cfg!(feature = "libipt")
            && kind == DecoderKind::Fast
            && self.code.source.cpu.is_some()
            && contradictions(&path) > 0
        {
            let second = self.decode_with(piece, DecoderKind::Libipt);
            if contradictions(&second) == 0 {
                return Ok(second);
            }
        }
        Ok(path)
    }

    fn decode_with(&mut self, piece: &Piece, kind: DecoderKind) -> Path {
        let (source, bytes) = (self.code.source, piece.bytes.as_slice());
        self.path.passes.reserve(piece.length + piece.length / 2);
        let parts = (&mut self.code, &mut self.path, &mut self.tokens);
        let mut follower =
            Follower::new(parts, piece.offset, piece.view, piece.anchored.iter().cloned().collect());
        follower.tokens.marks.clear();
        let mut start = find_psb(bytes).unwrap_or(bytes.len());
        while start < piece.length {
            let end =
                find_psb(&bytes[start + PSB.len()..]).map_or(bytes.len(), |next| start + PSB.len() + next);
            follower.catch_up(start);
            let clock = PacketClock::new(source.hardware.as_ref(), source.clock.start());
            follower.tokens.scan(bytes, start, end, &mut follower.code.places, clock);
            follower.begin_segment();
            match kind {
                DecoderKind::Fast => walk::walk(&mut follower, &mut self.memo),
                DecoderKind::Libipt => self.libipt.walk(&mut follower, &bytes[start..end], start),
            }
            start = end;
        }
        follower.path.exit(follower.address());
        follower.catch_up(usize::MAX);
        self.path.finish(&self.code.blocks)
    }
}
