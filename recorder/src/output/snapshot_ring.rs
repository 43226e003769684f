//! The flight recorder's memory: the last packets of one thread, with their events and memory addresses.
//!
//! A decoder can begin only at a PSB, so old packets are dropped up to one. What was dropped may have had events that
//! still hold, such as the thread's name or which code is mapped. The latest of each such kind is kept, and written
//! again before the first packet.
//!
//! An event's anchor is an offset in the engine's whole stream. The stream on disk lacks what was dropped, so anchors
//! are moved back as they are written.

use std::mem::discriminant;

use ptrec_raw::packet::{PSB, find_psb};
use ptrec_raw::{Event, EventKind, StoredPiece, StreamOffset, Ticks};

use super::address_ring::AddressRing;

/// Old packets are dropped only once the ring has this many times its size. Dropping moves all that stay, so doing it
/// seldom keeps the cost for each byte constant.
const GROWTH_BEFORE_TRIMMING: usize = 2;

/// A snapshot's compressed addresses may take this many times the size of its packets. That is enough for most programs.
pub const ADDRESS_BYTES_PER_PACKET_BYTE: usize = 8;

pub struct SnapshotRing {
    /// How many bytes of packets a snapshot is to have.
    size: usize,
    packets: Vec<u8>,
    /// The offset of the first of them in the engine's stream.
    start: u64,
    events: Vec<HeldEvent>,
    /// How many bytes of packets were dropped, and never written.
    dropped: u64,
    /// The events that must come before the first packet, if packets before it were dropped.
    preamble: Vec<Event>,
    addresses: AddressRing,
}

struct HeldEvent {
    /// The event lies at this offset in the engine's stream or, if it has no anchor, before it.
    offset: u64,
    event: Event,
}

/// One thread's part of one snapshot.
pub struct Excerpt {
    pub addresses: Vec<StoredPiece>,
    pub packets: Vec<u8>,
    pub events: Vec<Event>,
}

impl SnapshotRing {
    pub fn new(size: usize) -> Self {
        Self {
            size,
            packets: Vec::new(),
            start: 0,
            events: Vec::new(),
            dropped: 0,
            preamble: Vec::new(),
            addresses: AddressRing::new(ADDRESS_BYTES_PER_PACKET_BYTE * size),
        }
    }

    /// Takes the addresses of the part that is added next. A `Snapshot` event must be the end of such a part.
    pub fn add_addresses(&mut self, piece: StoredPiece) {
        self.addresses.add(piece);
    }

    /// Takes the stream's next part, and gives what is to be written for each `Snapshot` event in it.
    pub fn add(&mut self, packets: &[u8], events: &[Event]) -> Vec<Excerpt> {
        self.packets.extend(packets);
        let end = self.end();
        let mut excerpts = Vec::new();
        for event in events {
            let offset = event.anchor.map_or(end, |anchor| anchor.0);
            self.events.push(HeldEvent { offset, event: event.clone() });
            if matches!(event.kind, EventKind::Snapshot(_)) {
                excerpts.push(self.take_until(offset));
            }
        }
        if self.packets.len() > GROWTH_BEFORE_TRIMMING * self.size
            || self.addresses.exceeds(GROWTH_BEFORE_TRIMMING)
        {
            self.trim(end);
        }
        excerpts
    }

    /// What is left of a thread that has ended, as its part of the snapshot with this number.
    pub fn finish(mut self, number: u32) -> Excerpt {
        let mut excerpt = self.take_until(self.end());
        // The thread's end has to stay its last event, so the snapshot's comes just before.
        if let Some(last) = excerpt.events.pop() {
            excerpt.events.push(Event { kind: EventKind::Snapshot(number), ..last });
            excerpt.events.push(last);
        }
        excerpt
    }

    pub fn holds_crash(&self) -> bool {
        self.events.iter().any(|held| matches!(held.event.kind, EventKind::FatalSignal(_)))
    }

    fn end(&self) -> u64 {
        self.start + self.packets.len() as u64
    }

    fn take_until(&mut self, end: u64) -> Excerpt {
        self.trim(end);
        let start = Some(StreamOffset(self.start));
        let preamble = self.preamble.drain(..).map(|event| Event { anchor: start, ..event });
        let mut events: Vec<Event> = preamble.chain(self.events.drain(..).map(|held| held.event)).collect();
        for anchor in events.iter_mut().filter_map(|event| event.anchor.as_mut()) {
            anchor.0 -= self.dropped;
        }
        let packets = self.packets.drain(..(end - self.start) as usize).collect();
        self.start = end;
        Excerpt { addresses: self.addresses.take(self.dropped), packets, events }
    }

    /// Drops what a snapshot that ends at `end` does not need.
    fn trim(&mut self, end: u64) {
        let for_packets = droppable_length(&self.packets[..(end - self.start) as usize], self.size);
        let psb = self.addresses.first_period_that_fits().filter(|psb| (self.start..end).contains(&psb.0));
        let length = for_packets.max(psb.map_or(0, |psb| (psb.0 - self.start) as usize));
        if length == 0 {
            return;
        }
        self.packets.drain(..length);
        self.start += length as u64;
        self.dropped += length as u64;
        self.addresses.drop_before(StreamOffset(self.start));
        if self.preamble.is_empty() {
            // This tells the converter that what is missing was left out on purpose.
            self.preamble.push(Event { anchor: None, time: Ticks(0), kind: EventKind::Filtered });
        }
        for HeldEvent { event, .. } in self.events.extract_if(.., |held| held.offset <= self.start) {
            if matches!(
                event.kind,
                EventKind::Generation { .. } | EventKind::Name(_) | EventKind::SwitchIn { .. }
            ) {
                self.preamble.retain(|kept| discriminant(&kept.kind) != discriminant(&event.kind));
                self.preamble.push(event);
            }
        }
    }
}

/// The offset of the PSB from which to keep the packets.
///
/// That is the first one among the last `size` bytes. But PSBs may be further apart than that, and one may lie just
/// before the end. A snapshot that is too large is better than one with next to nothing in it. So unless at least half
/// of `size` is left, the PSB before is taken.
fn droppable_length(packets: &[u8], size: usize) -> usize {
    let excess = packets.len().saturating_sub(size);
    if excess == 0 {
        return 0;
    }
    let psb_from = |offset: usize| Some(offset + find_psb(&packets[offset..])?);
    if let Some(within) = psb_from(excess)
        && packets.len() - within >= size / 2
    {
        return within;
    }
    let psbs = std::iter::successors(psb_from(0), |psb| psb_from(psb + PSB.len()));
    psbs.take_while(|&psb| psb < excess).last().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use ptrec_raw::addresses::{AddressPiece, Span};

    use super::*;

    const PERIOD: usize = 100;

    /// Packets with a PSB at every hundredth byte, and padding between them.
    fn periods(count: usize) -> Vec<u8> {
        [PSB.as_slice(), &[0; PERIOD - PSB.len()]].concat().repeat(count)
    }

    fn event_at(offset: u64, kind: EventKind) -> Event {
        Event { anchor: Some(StreamOffset(offset)), time: Ticks(0), kind }
    }

    #[test]
    fn a_snapshot_begins_at_a_psb() {
        assert_eq!(droppable_length(&periods(3), 300), 0);
        assert_eq!(droppable_length(&periods(3), 250), 100);
        assert_eq!(droppable_length(&periods(3), 50), 200, "it is larger than was asked for");
        assert_eq!(droppable_length(&[0; 300], 50), 0);
    }

    #[test]
    fn a_psb_just_before_the_end_does_not_empty_a_snapshot() {
        assert_eq!(droppable_length(&periods(3)[..240], 80), 200);
        assert_eq!(droppable_length(&periods(3)[..239], 80), 100);
        assert_eq!(droppable_length(&periods(2)[50..120], 60), 0);
    }

    #[test]
    fn what_still_holds_is_said_again_before_the_first_packet() {
        let name = |name: &[u8]| EventKind::Name(name.to_vec());
        let events =
            [event_at(0, name(b"old")), event_at(150, name(b"new")), event_at(450, EventKind::Snapshot(1))];
        let mut ring = SnapshotRing::new(200);
        let [excerpt] = &ring.add(&periods(5), &events)[..] else { panic!("there is one snapshot") };
        assert_eq!(excerpt.packets, periods(2)[..150]);
        let expected = [
            event_at(0, EventKind::Filtered),
            event_at(0, name(b"new")),
            event_at(150, EventKind::Snapshot(1)),
        ];
        assert_eq!(excerpt.events, expected);

        ring.add(&[], &[event_at(500, EventKind::Exit)]);
        let rest = ring.finish(2);
        assert_eq!(rest.packets.len(), 50);
        assert_eq!(rest.events, [event_at(200, EventKind::Snapshot(2)), event_at(200, EventKind::Exit)]);
    }

    /// A piece with a body that does not compress, and a span for each pair of a PSB and the words that came before.
    fn piece(spans: &[(u64, u64)], bytes: usize) -> StoredPiece {
        let mut body = vec![0; bytes];
        blake3::Hasher::new().finalize_xof().fill(&mut body);
        let span = |&(psb, first)| Span { psb: Some(StreamOffset(psb)), first, words: 1 };
        StoredPiece::pack(&AddressPiece { spans: spans.iter().map(span).collect(), body }, 1).unwrap()
    }

    /// Ends the ring's next part with a snapshot. Gives its bytes of packets, and the PSB of each span.
    fn snapshot(ring: &mut SnapshotRing, packets: &[u8]) -> (usize, Vec<Option<u64>>) {
        let event = event_at(ring.end() + packets.len() as u64, EventKind::Snapshot(1));
        let [excerpt] = &ring.add(packets, &[event])[..] else { panic!("there is one snapshot") };
        let spans = excerpt.addresses.iter().flat_map(|piece| &piece.spans);
        (excerpt.packets.len(), spans.map(|span| span.psb.map(|psb| psb.0)).collect())
    }

    #[test]
    fn addresses_are_dropped_and_moved_with_their_packets() {
        let (mut ring, packets) = (SnapshotRing::new(200), periods(9));
        ring.add_addresses(piece(&[(0, 0), (100, 0)], 1));
        ring.add_addresses(piece(&[(200, 0), (300, 0), (400, 0)], 1));
        assert_eq!(snapshot(&mut ring, &packets[..450]), (150, vec![None, Some(0), Some(100)]));

        // A period that two snapshots share stays where the first has put it.
        ring.add_addresses(piece(&[(400, 1), (500, 0)], 1));
        assert_eq!(snapshot(&mut ring, &packets[450..550]), (100, vec![Some(100), Some(200)]));

        // The rest of one is dropped like any other.
        ring.add_addresses(piece(&[(500, 1), (700, 0)], 1));
        assert_eq!(snapshot(&mut ring, &packets[550..]), (200, vec![None, Some(250)]));
    }

    #[test]
    fn too_many_addresses_take_their_packets_with_them() {
        const SIZE: usize = 100 * PERIOD;
        let mut ring = SnapshotRing::new(SIZE);
        for period in 0..50 {
            ring.add_addresses(piece(
                &[(period * PERIOD as u64, 0)],
                ADDRESS_BYTES_PER_PACKET_BYTE * SIZE * 3 / 10,
            ));
            ring.add(&periods(1), &[]);
            assert!(ring.packets.len() <= 6 * PERIOD && !ring.addresses.exceeds(GROWTH_BEFORE_TRIMMING));
        }
        assert_eq!(snapshot(&mut ring, &[]), (300, vec![Some(0), Some(100), Some(200)]));
    }
}
