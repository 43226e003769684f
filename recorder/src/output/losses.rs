//! Counts what a recording lacks, from the records and events that were written.
//!
//! ptrec's last line comes from here, and not from what the engines believe. The rules are the converter's own, so
//! "nothing lost" cannot be said of a recording whose trace will have a gap for a missing thread or end.

use ptrec_raw::loss::{self, Evidence, Life};
use ptrec_raw::{Event, EventKind, Header, Record, RecordedSettings, StreamId};
use rustc_hash::FxHashMap;

pub struct Losses {
    evidence: Evidence,
    written_gaps: u64,
    lives: Vec<Life>,
    /// Each thread's index in `lives`.
    indexes: FxHashMap<StreamId, usize>,
    status: Option<i32>,
}

impl Losses {
    pub fn new(header: &Header, settings: &RecordedSettings) -> Self {
        let has_instructions = settings.has_user_code || settings.has_kernel_code;
        let evidence = match &header.hardware {
            _ if settings.is_whole_machine || !has_instructions => Evidence::Unsupervised,
            // Only the converter can infer the syscalls, from the code.
            Some(hardware) if !hardware.syscall_events => Evidence::Threads,
            _ => Evidence::of_supervised(header),
        };
        Self { evidence, written_gaps: 0, lives: Vec::new(), indexes: FxHashMap::default(), status: None }
    }

    pub fn add_record(&mut self, record: &Record) {
        match *record {
            Record::Stream { id, pid, tid, .. } => {
                self.indexes.insert(id, self.lives.len());
                self.lives.push(Life::new(self.evidence, pid, tid));
            }
            Record::End { status } => self.status = status,
            _ => {}
        }
    }

    pub fn add_events(&mut self, stream: StreamId, events: &[Event]) {
        let gaps = events.iter().filter(|event| matches!(event.kind, EventKind::Gap { .. }));
        self.written_gaps += gaps.count() as u64;
        if let Some(&index) = self.indexes.get(&stream) {
            for event in events {
                self.lives[index].add_event(event);
            }
        }
    }

    pub fn count(&self) -> u64 {
        let cut_short = self.lives.iter().filter(|life| !life.has_ended()).count();
        let derived = loss::derive(self.evidence, &self.lives, self.status).len();
        self.written_gaps + (cut_short + derived) as u64
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use ptrec_raw::{Recording, StreamItem};

    use super::*;

    /// What ptrec's last line would say of one of the recordings in `tests/kept`.
    fn count(set: &str) -> u64 {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/kept").join(set).join("recording");
        let recording = Recording::open(&folder).unwrap();
        let mut losses = Losses::new(
            &recording.header,
            &RecordedSettings { has_user_code: true, ..RecordedSettings::default() },
        );
        for record in &recording.records {
            losses.add_record(record);
            let Record::Stream { id, .. } = *record else { continue };
            for item in recording.stream(id).unwrap() {
                let StreamItem::Slice(slice) = item.unwrap() else { panic!("{set} is damaged") };
                losses.add_events(id, &slice.unpack().unwrap().events);
            }
        }
        losses.count()
    }

    #[test]
    fn loss_that_no_engine_marked_is_counted() {
        assert_eq!(["lost-child", "lost-end", "no-thread"].map(count), [1; 3]);
        assert_eq!(["family", "snapshots", "window", "only", "long", "kernel", "filter"].map(count), [0; 7]);
    }
}
