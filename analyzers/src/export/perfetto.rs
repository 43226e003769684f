//! Perfetto's protobuf trace: a track for each thread, with a slice for each call.

use std::io::Write;

use anyhow::Result;
use ptrec_cli::progress_bar;
use ptrec_trace::Thread;

use crate::Selection;
use crate::stack::{CallLimits, Happening, Minimum};
use crate::time::{Clock, Cost, origin};

/// Field numbers and values from Perfetto's `trace_packet.proto` and the files that it includes.
mod field {
    pub const PACKET: u64 = 1;
    pub const TIMESTAMP: u64 = 8;
    pub const SEQUENCE: u64 = 10;
    pub const TRACK_EVENT: u64 = 11;
    pub const INTERNED_DATA: u64 = 12;
    pub const SEQUENCE_FLAGS: u64 = 13;
    pub const TRACK_DESCRIPTOR: u64 = 60;
    pub const STATE_CLEARED: u64 = 1;
    pub const NEEDS_STATE: u64 = 2;

    pub const TRACK_UUID: u64 = 1;
    pub const TRACK_THREAD: u64 = 4;
    pub const THREAD_PID: u64 = 1;
    pub const THREAD_TID: u64 = 2;
    pub const THREAD_NAME: u64 = 5;

    pub const EVENT_NAMES: u64 = 2;
    pub const NAME_ID: u64 = 1;
    pub const NAME_TEXT: u64 = 2;

    pub const EVENT_ANNOTATION: u64 = 4;
    pub const EVENT_TYPE: u64 = 9;
    pub const EVENT_NAME_ID: u64 = 10;
    pub const EVENT_TRACK: u64 = 11;
    pub const EVENT_NAME: u64 = 23;
    pub const SLICE_BEGIN: u64 = 1;
    pub const SLICE_END: u64 = 2;
    pub const INSTANT: u64 = 3;
    pub const ANNOTATION_NUMBER: u64 = 3;
    pub const ANNOTATION_NAME: u64 = 10;
}

/// A protobuf message.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    fn number(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn text(self, field: u64, text: &str) -> Self {
        self.message(field, Self(text.into()))
    }

    fn message(self, field: u64, inner: Self) -> Self {
        let mut outer = self.varint(field << 3 | 2).varint(inner.0.len() as u64);
        outer.0.extend(inner.0);
        outer
    }
}

fn new() -> Message {
    Message::default()
}

fn write_packet(out: &mut dyn Write, flags: u64, packet: Message) -> Result<()> {
    let packet = packet.number(field::SEQUENCE, 1).number(field::SEQUENCE_FLAGS, flags);
    Ok(out.write_all(&new().message(field::PACKET, packet).0)?)
}

fn write_event(out: &mut dyn Write, thread: &Thread, time: u64, kind: u64, event: Message) -> Result<()> {
    let event = event.number(field::EVENT_TYPE, kind).number(field::EVENT_TRACK, track(thread));
    write_packet(
        out,
        field::NEEDS_STATE,
        new().number(field::TIMESTAMP, time).message(field::TRACK_EVENT, event),
    )
}

fn track(thread: &Thread) -> u64 {
    u64::from(thread.id.0) + 1
}

/// A call whose end has not been written yet.
struct Slice {
    start: u64,
    end: u64,
    /// The cost of the thread's selected instructions before it.
    spent: Cost,
}

pub(super) fn write(selection: &Selection, minimum: Option<Minimum>, out: &mut dyn Write) -> Result<()> {
    let (trace, functions) = (selection.trace(), selection.functions()?);
    let (has_clock, origin) = (Clock::of(trace)?.exists(), origin(trace)?.0);
    let names = functions.all().iter().fold(new(), |names, function| {
        let name = new()
            .number(field::NAME_ID, function.id.index() as u64 + 1)
            .text(field::NAME_TEXT, &function.name);
        names.message(field::EVENT_NAMES, name)
    });
    write_packet(out, field::STATE_CLEARED, new().message(field::INTERNED_DATA, names))?;

    let progress = progress_bar("Exporting", selection.threads().count() as u64);
    for thread in selection.threads() {
        let description = new()
            .number(field::THREAD_PID, thread.pid.0.cast_unsigned().into())
            .number(field::THREAD_TID, thread.tid.0.cast_unsigned().into())
            .text(field::THREAD_NAME, &String::from_utf8_lossy(&thread.name));
        let description =
            new().number(field::TRACK_UUID, track(thread)).message(field::TRACK_THREAD, description);
        write_packet(out, field::NEEDS_STATE, new().message(field::TRACK_DESCRIPTOR, description))?;

        let mut open: Vec<Slice> = Vec::new();
        // How much earlier than its true time the latest slice is shown.
        let mut advance = 0;
        let length = |cost: Cost| if has_clock { cost.elapsed } else { cost.instructions };
        selection.list_calls(thread, CallLimits { levels: None, minimum }, &mut |entry| {
            let time = if has_clock { entry.time.0.saturating_sub(origin) } else { entry.number };
            match entry.what {
                Happening::Call { function, cost, .. } => {
                    for slice in open.drain(entry.depth.min(open.len())..).rev() {
                        write_event(out, thread, slice.end, field::SLICE_END, new())?;
                    }
                    // A slice is as long as its selected instructions took. Its callees must fit in it, so they move
                    // up by the time of whatever was left out before them.
                    let limit = open.last().map_or(u64::MAX, |caller| caller.end);
                    let in_caller =
                        |caller: &Slice| caller.start.saturating_add(length(entry.spent - caller.spent));
                    let start = open.last().map_or(time, in_caller).min(limit);
                    advance = time.saturating_sub(start);
                    open.push(Slice {
                        start,
                        end: limit.min(start.saturating_add(length(cost))),
                        spent: entry.spent,
                    });
                    let count = new()
                        .text(field::ANNOTATION_NAME, "instructions")
                        .number(field::ANNOTATION_NUMBER, cost.instructions);
                    let event = new()
                        .number(field::EVENT_NAME_ID, function.index() as u64 + 1)
                        .message(field::EVENT_ANNOTATION, count);
                    write_event(out, thread, start, field::SLICE_BEGIN, event)
                }
                Happening::Event(text) | Happening::Gap(text) => write_event(
                    out,
                    thread,
                    time.saturating_sub(advance),
                    field::INSTANT,
                    new().text(field::EVENT_NAME, &text),
                ),
            }
        })?;
        open.iter()
            .rev()
            .try_for_each(|slice| write_event(out, thread, slice.end, field::SLICE_END, new()))?;
        progress.inc(1);
    }
    Ok(())
}
