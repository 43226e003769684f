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
mod probe;
mod scan;
mod scope;
mod verify;
mod walk;

pub use block::Block;
pub use clock::PacketClock;
pub use path::{Note, NoteKind, Path, SharedRuns};
pub use probe::{Arrival, Prober};
use ptrec_raw::packet::{PSB, find_psb};
use ptrec_trace::GapCause;
pub use scan::GuestContext;

use self::code::Code;
use self::follower::Follower;
use self::memo::Memo;
use self::path::PathBuilder;
use self::scan::Tokens;
use crate::source::{Piece, Source};

/// A worker forgets all that it knows when its tables have this many entries, which bounds its memory.
pub const TABLE_LIMIT: usize = 1 << 19;

const STALE_RETURNS: &str =
    "libipt lost its stack of returns, as it does in kernel code with return compression";
const FULL_FUP: u8 = 0xdd;
const TIP_PGD: u8 = 0x01;

/// The packets that make another decoder go on to an address and stop there.
pub fn interruption_at(address: ptrec_raw::Address) -> Vec<u8> {
    [&[FULL_FUP], address.0.to_le_bytes().as_slice(), &[TIP_PGD]].concat()
}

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
        if self.code.is_full() || self.path.runs.ends.len() > TABLE_LIMIT {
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
        let mut follower = Follower::new(parts, piece);
        let mut clock = piece.clock.clone();
        follower.tokens.marks.clear();
        let mut start = find_psb(bytes).unwrap_or(bytes.len());
        while start < piece.length {
            let end =
                find_psb(&bytes[start + PSB.len()..]).map_or(bytes.len(), |next| start + PSB.len() + next);
            follower.catch_up(start);
            follower.tokens.scan(
                bytes,
                start..end,
                &mut follower.code.places,
                &mut clock,
                !source.guests.is_empty(),
            );
            follower.begin_segment(start);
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
