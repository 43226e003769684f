//! The flight recorder's memory: the last packets of one thread, with their events.

use ptrec_raw::packet::{PSB, find_psb};
use ptrec_raw::{Event, EventKind, StreamOffset, Ticks};

pub struct Ring {
    size: usize,
    packets: Vec<u8>,
    /// The offset of the first of them in the engine's stream.
    start: u64,
    /// Each with the offset that it lies at or before.
    events: Vec<(u64, Event)>,
    /// How many bytes were never written.
    dropped: u64,
    /// What the first packet needs to have been told, if packets before it were dropped.
    preamble: Vec<Event>,
}

impl Ring {
    pub fn new(size: usize) -> Self {
        Self { size, packets: Vec::new(), start: 0, events: Vec::new(), dropped: 0, preamble: Vec::new() }
    }

    /// Takes the stream's next part, and gives what is to be written of each snapshot that ends in it.
    pub fn add(&mut self, packets: &[u8], events: &[Event]) -> Vec<(Vec<u8>, Vec<Event>)> {
        self.packets.extend(packets);
        let (end, mut snapshots) = (self.end(), Vec::new());
        for event in events {
            let offset = event.anchor.map_or(end, |anchor| anchor.0);
            self.events.push((offset, event.clone()));
            if matches!(event.kind, EventKind::Snapshot(_)) {
                snapshots.push(self.take(offset));
            }
        }
        // Trimming seldom keeps the copying cheap.
        if self.packets.len() > 2 * self.size {
            self.trim(end);
        }
        snapshots
    }

    /// What is left of a thread that has ended, as the snapshot of this number.
    pub fn finish(mut self, number: u32) -> (Vec<u8>, Vec<Event>) {
        let (packets, mut events) = self.take(self.end());
        if let Some(last) = events.last() {
            events.insert(events.len() - 1, Event { kind: EventKind::Snapshot(number), ..last.clone() });
        }
        (packets, events)
    }

    pub fn holds_crash(&self) -> bool {
        self.events.iter().any(|(_, event)| matches!(event.kind, EventKind::FatalSignal(_)))
    }

    fn end(&self) -> u64 {
        self.start + self.packets.len() as u64
    }

    fn take(&mut self, end: u64) -> (Vec<u8>, Vec<Event>) {
        self.trim(end);
        let start = Some(StreamOffset(self.start));
        let preamble = self.preamble.drain(..).map(|event| Event { anchor: start, ..event });
        let mut events: Vec<Event> = preamble.chain(self.events.drain(..).map(|(_, event)| event)).collect();
        events
            .iter_mut()
            .filter_map(|event| event.anchor.as_mut())
            .for_each(|anchor| anchor.0 -= self.dropped);
        let length = end - std::mem::replace(&mut self.start, end);
        (self.packets.drain(..length as usize).collect(), events)
    }

    /// Keeps what lies within the size before `end`, from a PSB on. If that has none, it keeps more.
    fn trim(&mut self, end: u64) {
        let packets = &self.packets[..(end - self.start) as usize];
        let Some(excess @ 1..) = packets.len().checked_sub(self.size) else { return };
        let earlier = || {
            let starts = std::iter::successors(find_psb(packets), |at| {
                Some(at + PSB.len() + find_psb(&packets[at + PSB.len()..])?)
            });
            starts.last()
        };
        let Some(length @ 1..) = find_psb(&packets[excess..]).map(|at| excess + at).or_else(earlier) else {
            return;
        };
        self.packets.drain(..length);
        (self.start, self.dropped) = (self.start + length as u64, self.dropped + length as u64);
        if self.preamble.is_empty() {
            self.preamble.push(Event { anchor: None, time: Ticks(0), kind: EventKind::Filtered });
        }
        for (_, event) in self.events.extract_if(.., |(offset, _)| *offset <= self.start) {
            if matches!(
                event.kind,
                EventKind::Generation { .. } | EventKind::Name(_) | EventKind::SwitchIn { .. }
            ) {
                self.preamble
                    .retain(|kept| std::mem::discriminant(&kept.kind) != std::mem::discriminant(&event.kind));
                self.preamble.push(event);
            }
        }
    }
}
