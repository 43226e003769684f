//! The recording's log: the records that say which streams and code there are.

use std::sync::Arc;

use parking_lot::Mutex;
use ptrec_raw::{Event, Header, Record, RecordedSettings, StreamId};

use super::calendar::CalendarClock;
use super::folder::Folder;
use super::losses::Losses;
use super::pages::UnwrittenPages;

/// A frame is read and checked as a whole. So this bounds what a reader holds, and what one damaged byte costs.
const RECORDS_PER_FRAME: usize = 1024;

/// Records wait in memory until packets are about to be written, which spares a write for each.
pub struct Log {
    folder: Arc<Folder>,
    pages: Arc<UnwrittenPages>,
    clock: CalendarClock,
    unwritten: Mutex<Vec<Record>>,
    losses: Mutex<Losses>,
}

impl Log {
    pub fn new(
        folder: Arc<Folder>,
        pages: Arc<UnwrittenPages>,
        header: &Header,
        settings: &RecordedSettings,
    ) -> Self {
        let clock = CalendarClock::start();
        let unwritten = Mutex::new(vec![clock.reading()]);
        Self { folder, pages, clock, unwritten, losses: Mutex::new(Losses::new(header, settings)) }
    }

    pub fn add(&self, record: Record) {
        self.losses.lock().add_record(&record);
        self.unwritten.lock().push(record);
    }

    /// Writes the pages of code and the records that wait, with a reading of the clock.
    pub fn flush(&self) {
        self.pages.write();
        // The lock is held while writing, so that no other thread's packets can overtake these records.
        let mut unwritten = self.unwritten.lock();
        unwritten.push(self.clock.reading());
        for records in unwritten.chunks(RECORDS_PER_FRAME) {
            self.folder.write(|writer| writer.append(records));
        }
        unwritten.clear();
    }

    /// Takes in the events that a stream is about to write, since they show what has been lost.
    pub fn account_for(&self, stream: StreamId, events: &[Event]) {
        self.losses.lock().add_events(stream, events);
    }

    pub fn gaps(&self) -> u64 {
        self.losses.lock().count()
    }
}
