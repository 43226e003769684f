//! Cuts streams at PSBs into pieces that decode alone.

use std::collections::VecDeque;

use ptrec_raw::packet::{Packet, PacketError, PacketReader, find_psb};
use ptrec_raw::{Event, EventKind, GapCause, SpaceId, StreamOffset, View};
use ptrec_trace::ThreadId;

use super::{Parts, Source};

/// A piece becomes a chunk. Longer ones compress better, and shorter ones are quicker to seek in.
const PIECE_LENGTH: usize = 1 << 20;
/// Bounds a piece's memory where events outweigh packets.
const PIECE_EVENTS: usize = 1 << 17;
/// Packets that go on for longer without a PSB are dropped up to the next one.
const LONGEST_PIECE: usize = 32 << 20;

/// Part of a stream.
pub struct Piece {
    pub thread: ThreadId,
    /// Where `bytes` begins in the stream.
    pub offset: StreamOffset,
    /// Its packets and then, if it continues, the next piece's PSB+, which says where this one stops.
    pub bytes: Vec<u8>,
    /// How many of the bytes are its own.
    pub length: usize,
    /// The code at its start.
    pub view: (SpaceId, View),
    /// Events anchored in it or at its end.
    pub anchored: Vec<Event>,
    /// Events without an anchor. They may belong to a later piece, but to no earlier one.
    pub loose: Vec<Event>,
    pub end: PieceEnd,
    pub weight: u64,
}

/// What follows a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PieceEnd {
    Continues,
    /// Packets were lost, as its last event says.
    Lost,
    Damaged,
    Last,
}

/// All pieces of a source, stream after stream.
pub struct Pieces<'s> {
    source: &'s Source,
    next_thread: ThreadId,
    cutter: Option<Cutter>,
}

impl<'s> Pieces<'s> {
    pub fn new(source: &'s Source) -> Self {
        Self { source, next_thread: ThreadId(0), cutter: None }
    }
}

impl Iterator for Pieces<'_> {
    type Item = anyhow::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut cutter = match self.cutter.take() {
            Some(cutter) => cutter,
            None => {
                let (thread, stream) = (self.next_thread, self.source.streams.get(self.next_thread.index())?);
                self.next_thread.0 += 1;
                match (stream.open)() {
                    Ok(parts) => Cutter::new(thread, parts),
                    Err(error) => return Some(Err(error)),
                }
            }
        };
        let piece = cutter.next();
        self.cutter = piece.as_ref().is_ok_and(|piece| piece.end != PieceEnd::Last).then_some(cutter);
        Some(piece)
    }
}

struct Cutter {
    thread: ThreadId,
    parts: Parts,
    offset: StreamOffset,
    bytes: Vec<u8>,
    /// No PSB to cut at begins before this place in `bytes`.
    searched: usize,
    view: (SpaceId, View),
    anchored: VecDeque<Event>,
    /// The anchors at which packets were lost.
    losses: VecDeque<StreamOffset>,
    loose: Vec<Event>,
    weight: u64,
}

impl Cutter {
    fn new(thread: ThreadId, parts: Parts) -> Self {
        let (offset, bytes, view, anchored, losses, loose) = Default::default();
        Self { thread, parts, offset, bytes, searched: 0, view, anchored, losses, loose, weight: 0 }
    }

    fn next(&mut self) -> anyhow::Result<Piece> {
        loop {
            let loss =
                self.losses.front().map(|loss| self.place_of(*loss)).filter(|at| *at <= self.bytes.len());
            if let Some((length, ahead)) = self.find_cut(loss.unwrap_or(self.bytes.len())) {
                return Ok(self.cut(length, ahead, PieceEnd::Continues));
            }
            if let Some(length) = loss {
                self.losses.pop_front();
                return Ok(self.cut(length, length, PieceEnd::Lost));
            }
            let length = self.bytes.len();
            if length > LONGEST_PIECE {
                return Ok(self.cut(length, length, PieceEnd::Damaged));
            }
            let Some(part) = self.parts.next().transpose()? else {
                return Ok(self.cut(length, length, PieceEnd::Last));
            };
            self.weight += part.weight;
            let follows = part
                .slice
                .as_ref()
                .is_some_and(|slice| slice.offset.0 == self.offset.0.wrapping_add(length as u64));
            let before = (!follows).then(|| self.cut(length, length, PieceEnd::Damaged));
            if let Some(slice) = part.slice {
                if !follows {
                    self.offset = slice.offset;
                }
                self.bytes.extend(slice.packets);
                slice.events.into_iter().for_each(|event| self.add(event));
            }
            if let Some(piece) = before {
                return Ok(piece);
            }
        }
    }

    fn place_of(&self, offset: StreamOffset) -> usize {
        offset.0.saturating_sub(self.offset.0) as usize
    }

    fn add(&mut self, event: Event) {
        let Some(anchor) = event.anchor else { return self.loose.push(event) };
        if matches!(event.kind, EventKind::Gap { cause: GapCause::BufferFull | GapCause::Virtualization, .. })
        {
            self.losses.push_back(anchor);
        }
        self.anchored.push_back(event);
    }

    /// The start and end of a PSB+ that ends a full piece.
    fn find_cut(&mut self, limit: usize) -> Option<(usize, usize)> {
        let crowded = self.anchored.get(PIECE_EVENTS).and_then(|event| event.anchor);
        let full = crowded.map_or(PIECE_LENGTH, |anchor| self.place_of(anchor).clamp(1, PIECE_LENGTH));
        let (bytes, from) = (&self.bytes[..limit], full.max(self.searched));
        let Some(start) = find_psb(bytes.get(from..)?).map(|start| from + start) else {
            self.searched = limit.saturating_sub(16);
            return None;
        };
        let mut reader = PacketReader::new(bytes, start);
        loop {
            match reader.read() {
                Ok(Packet::PsbEnd | Packet::Ovf) => return Some((start, reader.offset)),
                Ok(_) => {}
                Err(PacketError::Malformed) => return Some((start, limit.min(reader.offset + 16))),
                Err(PacketError::Incomplete) => return None,
            }
        }
    }

    fn cut(&mut self, length: usize, ahead: usize, end: PieceEnd) -> Piece {
        let mut rest = Vec::with_capacity(if end == PieceEnd::Continues { self.bytes.capacity() } else { 0 });
        rest.extend(&self.bytes[length..]);
        let mut bytes = std::mem::replace(&mut self.bytes, rest);
        bytes.truncate(ahead);
        let (offset, view) = (self.offset, self.view);
        self.offset.0 = offset.0.wrapping_add(length as u64);
        let is_final = matches!(end, PieceEnd::Last | PieceEnd::Damaged);
        let own =
            self.anchored.iter().take_while(|event| is_final || event.anchor <= Some(self.offset)).count();
        let anchored: Vec<Event> = self.anchored.drain(..own).collect();
        for event in &anchored {
            if let EventKind::View { space, view } = event.kind {
                self.view = (space, view);
            }
        }
        self.searched = 0;
        let (loose, weight) = (std::mem::take(&mut self.loose), std::mem::take(&mut self.weight));
        Piece { thread: self.thread, offset, bytes, length, view, anchored, loose, end, weight }
    }
}
