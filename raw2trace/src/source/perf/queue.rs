//! Joins the chunks of one of perf's PT buffers into a stream.

use std::ops::Range;
use std::sync::Arc;

use memchr::memmem;
use ptrec_raw::packet::find_psb;
use ptrec_raw::{Event, EventKind, GapCause, Slice, StreamOffset, Ticks};

use crate::memory::Content;
use crate::source::{Owner, Part, Stream};

const SLICE_LENGTH: usize = 1 << 18;
/// perf pads each chunk to a multiple of this.
const ALIGNMENT: usize = 8;
/// A PSB+ with a time stamp is unique within this length.
const FINGERPRINT_LENGTH: usize = 64;

/// Packets that perf took from a buffer at once.
#[derive(Clone)]
pub struct Chunk {
    pub content: Content,
    pub place: Range<usize>,
    /// How many bytes the CPU had written before these.
    pub offset: u64,
}

impl Chunk {
    fn bytes(&self) -> &[u8] {
        &(*self.content).as_ref()[self.place.clone()]
    }

    fn truncate(&mut self, length: usize) {
        self.place.end = self.place.end.min(self.place.start.saturating_add(length));
    }
}

#[derive(Default)]
pub struct Queue {
    pub chunks: Vec<Chunk>,
    /// The offsets at which packets were lost.
    pub losses: Vec<(u64, GapCause)>,
}

impl Queue {
    pub fn into_stream(mut self, owner: Owner, has_snapshots: bool) -> Stream {
        let mut events = if has_snapshots { self.join_snapshots() } else { self.join_continuous() };
        events.sort_by_key(|event| event.anchor);
        let weight = self.chunks.iter().map(|chunk| chunk.place.len() as u64).sum();
        let chunks = Arc::<[Chunk]>::from(self.chunks);
        Stream::new(owner, weight, move || {
            let (chunks, mut events) = (Arc::clone(&chunks), events.clone());
            let starts: Vec<_> = (0..chunks.len())
                .flat_map(|chunk| {
                    (0..chunks[chunk].place.len()).step_by(SLICE_LENGTH).map(move |start| (chunk, start))
                })
                .collect();
            Ok(Box::new(starts.into_iter().map(move |(chunk, start)| {
                let (offset, rest) =
                    (chunks[chunk].offset.wrapping_add(start as u64), &chunks[chunk].bytes()[start..]);
                let packets = rest[..rest.len().min(SLICE_LENGTH)].to_vec();
                let (weight, events) = (packets.len() as u64, std::mem::take(&mut events));
                Ok(Part { slice: Some(Slice { offset: StreamOffset(offset), packets, events }), weight })
            })))
        })
    }

    fn join_continuous(&mut self) -> Vec<Event> {
        let first = self.chunks.first().map_or(0, |chunk| chunk.offset);
        let mut next = u64::MAX;
        for chunk in self.chunks.iter_mut().rev() {
            chunk.offset = chunk.offset.wrapping_sub(first);
            chunk.truncate(next.wrapping_sub(chunk.offset).try_into().unwrap_or(usize::MAX));
            next = chunk.offset;
        }
        let gap = |(offset, cause): (u64, _)| {
            anchored(offset.saturating_sub(first), EventKind::Gap { cause, address: None })
        };
        self.losses.drain(..).map(gap).collect()
    }

    /// Each snapshot holds the buffer's latest bytes, so it may begin inside the one before.
    fn join_snapshots(&mut self) -> Vec<Event> {
        let (mut joined, mut events) = (Vec::<Chunk>::new(), Vec::new());
        for (mut chunk, number) in std::mem::take(&mut self.chunks).into_iter().zip(1..) {
            chunk.place.start += find_psb(chunk.bytes()).unwrap_or(chunk.place.len());
            let shared = joined.last().and_then(|before| overlap(before.bytes(), chunk.bytes()));
            if let Some((before, shared)) = joined.last_mut().zip(shared) {
                before.truncate(shared.start);
                chunk.offset = before.offset + shared.start as u64;
            } else if !chunk.place.is_empty() {
                chunk.offset = joined.last().map_or(0, |before| before.offset + before.place.len() as u64);
                events.push(anchored(chunk.offset, EventKind::Filtered));
            } else {
                continue;
            }
            events.push(anchored(
                chunk.offset + chunk.bytes().len() as u64 - padding(chunk.bytes()) as u64,
                EventKind::Snapshot(number),
            ));
            joined.push(chunk);
        }
        self.chunks = joined;
        events
    }
}

/// The end of `earlier` with which `later` begins.
fn overlap(earlier: &[u8], later: &[u8]) -> Option<Range<usize>> {
    let end = earlier.len() - padding(earlier);
    let starts = memmem::find_iter(&earlier[..end], later.get(..FINGERPRINT_LENGTH)?);
    starts.take(16).map(|start| start..end).find(|shared| later.starts_with(&earlier[shared.clone()]))
}

fn padding(bytes: &[u8]) -> usize {
    bytes.iter().rev().take(ALIGNMENT - 1).take_while(|byte| **byte == 0).count()
}

fn anchored(offset: u64, kind: EventKind) -> Event {
    Event { anchor: Some(StreamOffset(offset)), time: Ticks(0), kind }
}
