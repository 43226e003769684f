//! Prints what each thread's analyzer writes: thread after thread, or interleaved by time.
//!
//! A walk pushes its results and cannot pause. So to interleave, each walk runs on a thread of its own, and sends
//! batches of lines through a channel that holds one. The merger always prints from the walk whose next line is
//! earliest. It starts a walk only when its first line is due, so there are only as many threads as the traced program
//! had at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;

use anyhow::{Context, Result};
use clap::ValueEnum;
use ptrec_cli::thread_builder;
use ptrec_trace::{Thread, Time};

use crate::Selection;

const BATCH_BYTES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Order {
    /// Thread after thread, in the order in which they began
    Thread,
    /// Interleaved by time
    Time,
}

/// Some of a thread's lines.
#[derive(Default)]
struct Batch {
    text: Vec<u8>,
    /// Each time at which something happened, and the index in `text` at which its lines end.
    ends: Vec<(Time, usize)>,
}

enum Destination<'o> {
    Output(&'o mut dyn Write),
    Merger(SyncSender<Result<Batch>>),
}

/// Where one thread's lines go.
pub(crate) struct LineSink<'o> {
    batch: Batch,
    time: Time,
    destination: Destination<'o>,
}

impl<'o> LineSink<'o> {
    fn new(destination: Destination<'o>) -> Self {
        Self { batch: Batch::default(), time: Time(0), destination }
    }

    /// The buffer to add whole lines to, about something that happened at this time.
    #[inline]
    pub fn at(&mut self, time: Time) -> io::Result<&mut Vec<u8>> {
        if self.batch.text.len() >= BATCH_BYTES {
            self.flush()?;
        }
        if time != self.time {
            self.batch.ends.push((self.time, self.batch.text.len()));
            self.time = time;
        }
        Ok(&mut self.batch.text)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.batch.ends.push((self.time, self.batch.text.len()));
        match &mut self.destination {
            Destination::Output(out) => out.write_all(&self.batch.text)?,
            Destination::Merger(sender) => {
                sender.send(Ok(std::mem::take(&mut self.batch))).map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
        }
        self.batch.text.clear();
        self.batch.ends.clear();
        Ok(())
    }
}

/// The merger's end of one walk's channel.
struct RunningWalk {
    batches: Receiver<Result<Batch>>,
    batch: Batch,
    /// The index in the batch's `ends` of what is due next.
    next: usize,
}

impl RunningWalk {
    /// Prints the text that was due, and returns when the next is.
    fn print_next(&mut self, out: &mut dyn Write) -> Result<Option<Time>> {
        if let Some(&(_, end)) = self.batch.ends.get(self.next) {
            let start = self.batch.ends[..self.next].last().map_or(0, |(_, end)| *end);
            out.write_all(&self.batch.text[start..end])?;
            self.next += 1;
        }
        if self.next == self.batch.ends.len() {
            let Ok(batch) = self.batches.recv() else { return Ok(None) };
            self.batch = batch?;
            self.next = 0;
        }
        Ok(self.batch.ends.get(self.next).map(|(time, _)| *time))
    }
}

/// Calls `list_thread` for each selected thread, and prints what it writes.
pub(crate) fn write<'t>(
    selection: &Selection<'t>,
    order: Order,
    out: &mut dyn Write,
    list_thread: impl Fn(&'t Thread, &mut LineSink) -> Result<()> + Sync,
) -> Result<()> {
    let threads: Vec<&Thread> = selection.threads().collect();
    let fill = |thread, sink: &mut LineSink| list_thread(thread, sink).and_then(|()| Ok(sink.flush()?));
    if order == Order::Thread || threads.len() == 1 {
        let mut sink = LineSink::new(Destination::Output(out));
        return threads.into_iter().try_for_each(|thread| fill(thread, &mut sink));
    }
    let mut due = BinaryHeap::new();
    for (index, thread) in threads.iter().enumerate() {
        let markers =
            selection.trace().chunks_of(thread.id).first().map(|chunk| selection.trace().markers(chunk));
        let start = markers.transpose()?.and_then(|markers| Some(markers.first()?.time));
        due.push(Reverse((start.unwrap_or_default(), index)));
    }
    thread::scope(|scope| {
        let mut walks: Vec<Option<RunningWalk>> = threads.iter().map(|_| None).collect();
        while let Some(Reverse((_, index))) = due.pop() {
            let running = match &mut walks[index] {
                Some(running) => running,
                unstarted => {
                    let (sender, batches) = mpsc::sync_channel(1);
                    let thread = threads[index];
                    let fill = &fill;
                    let walk = move || {
                        if let Err(error) =
                            fill(thread, &mut LineSink::new(Destination::Merger(sender.clone())))
                        {
                            // The receiver is gone if the listing has ended already.
                            sender.send(Err(error)).ok();
                        }
                    };
                    thread_builder().and_then(|builder| builder.spawn_scoped(scope, walk)).context(
                            "listing by time takes a thread for each traced thread that is alive, and `--order thread` \
                             takes none; cannot start another",
                        )?;
                    unstarted.insert(RunningWalk { batches, batch: Batch::default(), next: 0 })
                }
            };
            match running.print_next(out)? {
                Some(time) => due.push(Reverse((time, index))),
                None => walks[index] = None,
            }
        }
        Ok(())
    })
}
