//! Cuts streams at PSBs into pieces that decode alone.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use ptrec_raw::packet::{Packet, PacketError, PacketReader, find_psb};
use ptrec_raw::{Event, EventKind, GapCause, Generation, SpaceId, StreamOffset, Ticks};

use super::{Parts, Source};
use crate::decode::PacketClock;
use crate::memory::NOWHERE;

/// A piece becomes a chunk. Longer ones compress better, and shorter ones are quicker to seek in.
const PIECE_LENGTH: usize = 1 << 20;
/// Where streams are merged by time, each has a piece in memory. Together they have about this length.
const MERGED_LENGTH: usize = 8 << 20;
/// Bounds a piece's memory where events outweigh packets.
const PIECE_EVENTS: usize = 1 << 17;
/// Packets that go on for longer without a PSB are dropped up to the next one.
const LONGEST_PIECE: usize = 32 << 20;

/// Part of a stream.
pub struct Piece {
    /// A place in [`Source::streams`].
    pub stream: usize,
    /// In a scheduled source, the time at its start. No later piece has an earlier one.
    pub time: Ticks,
    /// The host's clock at its start. It shows a time only if the piece begins in a guest, where packets have none.
    pub clock: PacketClock,
    /// Where `bytes` begins in the stream.
    pub offset: StreamOffset,
    /// Its packets and then, if it continues, the next piece's PSB+, which says where this one stops.
    pub bytes: Vec<u8>,
    /// How many of the bytes are its own.
    pub length: usize,
    /// The code at its start.
    pub generation: (SpaceId, Generation),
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
    /// Packets were lost or left out, as its last event says.
    Lost,
    Damaged,
    Last,
}

/// All pieces of a source: stream after stream, or in order of time if it is scheduled.
pub struct Pieces<'s> {
    source: &'s Source,
    by_time: bool,
    unopened: std::ops::Range<usize>,
    /// The next piece of each open stream.
    ready: BTreeMap<(Ticks, usize), (Piece, Cutter)>,
    /// The stream whose piece was given last.
    current: Option<(Ticks, Cutter)>,
}

impl<'s> Pieces<'s> {
    pub fn new(source: &'s Source) -> Self {
        Self { by_time: source.is_scheduled, ..Self::by_stream(source) }
    }

    pub fn by_stream(source: &'s Source) -> Self {
        Self {
            source,
            by_time: false,
            unopened: 0..source.streams.len(),
            ready: BTreeMap::new(),
            current: None,
        }
    }

    fn prepare(&mut self, earliest: Ticks, mut cutter: Cutter) -> Result<()> {
        let mut piece = cutter.next()?;
        if self.by_time {
            let mut clock = piece.clock.clone();
            let header = find_psb(&piece.bytes).and_then(|start| Header::read(&piece.bytes, start));
            piece.time = header.and_then(|it| clock.follow(it.time?)).unwrap_or_default().max(earliest);
        }
        piece.time = piece.time.max(piece.clock.now().unwrap_or_default());
        self.ready.insert((piece.time, piece.stream), (piece, cutter));
        Ok(())
    }

    fn advance(&mut self) -> Result<Option<Piece>> {
        if let Some((time, cutter)) = self.current.take() {
            self.prepare(time, cutter)?;
        }
        while (self.by_time || self.ready.is_empty())
            && let Some(stream) = self.unopened.next()
        {
            self.prepare(Ticks(0), Cutter::new(self.source, stream, self.by_time)?)?;
        }
        let Some((_, (piece, cutter))) = self.ready.pop_first() else { return Ok(None) };
        self.current = (piece.end != PieceEnd::Last).then_some((piece.time, cutter));
        Ok(Some(piece))
    }
}

impl Iterator for Pieces<'_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}

/// A PSB+.
struct Header {
    end: usize,
    /// Its TSC packet. A guest's does not count, because it includes that guest's offset.
    time: Option<Packet>,
    is_in_guest: bool,
}

impl Header {
    /// `None` if the bytes end before it does.
    fn read(bytes: &[u8], start: usize) -> Option<Self> {
        let (mut reader, mut time, mut is_in_guest) = (PacketReader::new(bytes, start), None, false);
        let end = loop {
            match reader.read() {
                Ok(Packet::PsbEnd | Packet::Ovf) => break reader.offset,
                Ok(packet @ Packet::Tsc(_)) => time = Some(packet),
                Ok(Packet::Pip { non_root, .. }) => is_in_guest = non_root,
                Ok(_) => {}
                Err(PacketError::Malformed) => break bytes.len().min(reader.offset + 16),
                Err(PacketError::Incomplete) => return None,
            }
        };
        Some(Self { end, time: time.filter(|_| !is_in_guest), is_in_guest })
    }
}

struct Cutter {
    stream: usize,
    length: usize,
    parts: Parts,
    offset: StreamOffset,
    bytes: Vec<u8>,
    /// No PSB to cut at begins before this place in `bytes`.
    searched: usize,
    generation: (SpaceId, Generation),
    clock: PacketClock,
    anchored: VecDeque<Event>,
    /// The anchors at which packets were lost.
    losses: VecDeque<StreamOffset>,
    loose: Vec<Event>,
    weight: u64,
    is_hardware: bool,
}

impl Cutter {
    fn new(source: &Source, stream: usize, is_merged: bool) -> Result<Self> {
        let (offset, bytes, anchored, losses, loose) = Default::default();
        let parts = (source.streams[stream].open)()?;
        let generation =
            (source.streams[stream].turns.last().map_or(SpaceId(0), |turn| turn.space), Generation(0));
        let sharers = if is_merged { source.streams.len() } else { 1 };
        let length = (MERGED_LENGTH / sharers).clamp(PIECE_LENGTH / 32, PIECE_LENGTH);
        Ok(Self {
            stream,
            length,
            parts,
            offset,
            bytes,
            searched: 0,
            clock: PacketClock::new(source.hardware.as_ref(), source.clock.start()),
            generation,
            anchored,
            losses,
            loose,
            weight: 0,
            is_hardware: source.hardware.is_some(),
        })
    }

    fn next(&mut self) -> Result<Piece> {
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
            if !follows && !self.is_hardware {
                // What was lost may have named another generation.
                self.generation = (NOWHERE, Generation(0));
            }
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
        // A software engine's filter stops at a packet's end, and does so at every call out of the recorded code.
        if matches!(event.kind, EventKind::Gap { cause: GapCause::BufferFull | GapCause::Virtualization, .. })
            || (self.is_hardware && event.kind == EventKind::Filtered)
        {
            self.losses.push_back(anchor);
        }
        self.anchored.push_back(event);
    }

    /// The start and end of a PSB+ that ends a full piece.
    fn find_cut(&mut self, limit: usize) -> Option<(usize, usize)> {
        let crowded = self.anchored.get(PIECE_EVENTS).and_then(|event| event.anchor);
        let full = crowded.map_or(self.length, |anchor| self.place_of(anchor).clamp(1, self.length));
        loop {
            let (bytes, from) = (&self.bytes[..limit], full.max(self.searched));
            let Some(start) = find_psb(bytes.get(from..)?).map(|start| from + start) else {
                self.searched = from.max(limit.saturating_sub(16));
                return None;
            };
            let header = Header::read(bytes, start)?;
            // For a piece that begins in a guest, all packets before must be read to learn the host's time.
            if !header.is_in_guest || start > LONGEST_PIECE / 4 {
                return Some((start, header.end));
            }
            self.searched = header.end;
        }
    }

    fn cut(&mut self, length: usize, ahead: usize, end: PieceEnd) -> Piece {
        let mut rest = Vec::with_capacity(if end == PieceEnd::Continues { self.bytes.capacity() } else { 0 });
        rest.extend(&self.bytes[length..]);
        let mut bytes = std::mem::replace(&mut self.bytes, rest);
        bytes.truncate(ahead);
        let (offset, generation, clock) = (self.offset, self.generation, self.clock.take());
        if Header::read(&bytes, length).is_some_and(|next| next.is_in_guest) {
            self.clock = clock.clone();
            self.clock.follow_host(&bytes[..length]);
        }
        self.offset.0 = offset.0.wrapping_add(length as u64);
        let is_final = matches!(end, PieceEnd::Last | PieceEnd::Damaged);
        let own =
            self.anchored.iter().take_while(|event| is_final || event.anchor <= Some(self.offset)).count();
        let anchored: Vec<Event> = self.anchored.drain(..own).collect();
        for event in &anchored {
            if let EventKind::Generation { space, generation } = event.kind {
                self.generation = (space, generation);
            }
        }
        self.searched = 0;
        let (loose, weight) = (std::mem::take(&mut self.loose), std::mem::take(&mut self.weight));
        Piece {
            stream: self.stream,
            time: Ticks(0),
            clock,
            offset,
            bytes,
            length,
            generation,
            anchored,
            loose,
            end,
            weight,
        }
    }
}
