//! Joins what perf took from one AUX area into a stream.
//!
//! In continuous tracing the buffers follow each other, and each says its offset. In snapshot mode each buffer is the
//! area's whole content at some moment, so it may overlap the one before, or begin after a hole.

use std::ops::Range;
use std::sync::Arc;

use memchr::memmem;
use ptrec_raw::packet::find_psb;
use ptrec_raw::{Event, EventKind, GapCause, StreamOffset, StreamSlice, Ticks};

use crate::memory::Content;
use crate::source::stream::{PacketStream, SLICE_LENGTH, StreamOwner, StreamPart};

/// perf pads each buffer to a multiple of this.
const ALIGNMENT: usize = 8;
/// A PSB+ with a time stamp is unique within this length.
const FINGERPRINT_LENGTH: usize = 64;
/// Without time stamps it may not be, so this bounds how many matches are compared in full.
const MOST_OVERLAPS_TRIED: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AuxMode {
    Continuous,
    Snapshots,
}

/// Packets that perf took from an AUX area at once.
#[derive(Clone)]
pub struct AuxBuffer {
    pub content: Content,
    /// Where they are in `content`.
    pub range: Range<usize>,
    /// How many bytes the CPU had written before these.
    pub offset: u64,
}

impl AuxBuffer {
    fn bytes(&self) -> &[u8] {
        &(*self.content).as_ref()[self.range.clone()]
    }

    fn truncate(&mut self, length: usize) {
        self.range.end = self.range.end.min(self.range.start.saturating_add(length));
    }
}

#[derive(Default)]
pub struct AuxQueue {
    pub buffers: Vec<AuxBuffer>,
    /// The offsets at which packets were lost.
    pub losses: Vec<(u64, GapCause)>,
}

impl AuxQueue {
    pub fn into_stream(mut self, owner: StreamOwner, mode: AuxMode) -> PacketStream {
        let mut events = match mode {
            AuxMode::Snapshots => self.join_snapshots(),
            AuxMode::Continuous => self.join_continuous(),
        };
        events.sort_by_key(|event| event.anchor);
        let stored_length = self.buffers.iter().map(|buffer| buffer.range.len() as u64).sum();
        let buffers = Arc::<[AuxBuffer]>::from(self.buffers);
        PacketStream::new(owner, stored_length, move || {
            let buffers = Arc::clone(&buffers);
            // All events go with the first slice. Their anchors say where they belong.
            let mut events = events.clone();
            let starts: Vec<_> = (0..buffers.len())
                .flat_map(|buffer| {
                    (0..buffers[buffer].range.len()).step_by(SLICE_LENGTH).map(move |start| (buffer, start))
                })
                .collect();
            Ok(Box::new(starts.into_iter().map(move |(buffer, start)| {
                let offset = buffers[buffer].offset.wrapping_add(start as u64);
                let rest = &buffers[buffer].bytes()[start..];
                let packets = rest[..rest.len().min(SLICE_LENGTH)].to_vec();
                let stored_length = packets.len() as u64;
                let events = std::mem::take(&mut events);
                Ok(StreamPart {
                    slice: Some(StreamSlice { offset: StreamOffset(offset), packets, events }),
                    stored_length,
                })
            })))
        })
    }

    /// Counts offsets from the first buffer, and cuts off each buffer's padding by the offset of the next. Gives the
    /// gaps.
    fn join_continuous(&mut self) -> Vec<Event> {
        let first = self.buffers.first().map_or(0, |buffer| buffer.offset);
        let mut next = u64::MAX;
        for buffer in self.buffers.iter_mut().rev() {
            buffer.offset = buffer.offset.wrapping_sub(first);
            buffer.truncate(next.wrapping_sub(buffer.offset).try_into().unwrap_or(usize::MAX));
            next = buffer.offset;
        }
        let gap = |(offset, cause): (u64, _)| {
            anchored(offset.saturating_sub(first), EventKind::Gap { cause, address: None })
        };
        self.losses.drain(..).map(gap).collect()
    }

    /// Removes overlaps. Gives an event for each snapshot's end, and one for each hole before a snapshot.
    fn join_snapshots(&mut self) -> Vec<Event> {
        let mut joined = Vec::<AuxBuffer>::new();
        let mut events = Vec::new();
        for (mut buffer, number) in std::mem::take(&mut self.buffers).into_iter().zip(1..) {
            buffer.range.start += find_psb(buffer.bytes()).unwrap_or(buffer.range.len());
            let shared = joined.last().and_then(|before| overlap(before.bytes(), buffer.bytes()));
            if let Some((before, shared)) = joined.last_mut().zip(shared) {
                before.truncate(shared.start);
                buffer.offset = before.offset + shared.start as u64;
            } else if !buffer.range.is_empty() {
                buffer.offset = joined.last().map_or(0, |before| before.offset + before.range.len() as u64);
                events.push(anchored(buffer.offset, EventKind::Filtered));
            } else {
                continue;
            }
            events.push(anchored(
                buffer.offset + buffer.bytes().len() as u64 - padding(buffer.bytes()) as u64,
                EventKind::Snapshot(number),
            ));
            joined.push(buffer);
        }
        self.buffers = joined;
        events
    }
}

/// The end of `earlier` with which `later` begins.
fn overlap(earlier: &[u8], later: &[u8]) -> Option<Range<usize>> {
    let end = earlier.len() - padding(earlier);
    let starts = memmem::find_iter(&earlier[..end], later.get(..FINGERPRINT_LENGTH)?);
    starts
        .take(MOST_OVERLAPS_TRIED)
        .map(|start| start..end)
        .find(|shared| later.starts_with(&earlier[shared.clone()]))
}

fn padding(bytes: &[u8]) -> usize {
    bytes.iter().rev().take(ALIGNMENT - 1).take_while(|byte| **byte == 0).count()
}

fn anchored(offset: u64, kind: EventKind) -> Event {
    Event { anchor: Some(StreamOffset(offset)), time: Ticks(0), kind }
}
