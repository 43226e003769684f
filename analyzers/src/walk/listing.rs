//! Prints what each thread's analyzer writes: thread after thread, or interleaved by time.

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
    /// Where the text of each time ends.
    ends: Vec<(Time, usize)>,
}

enum Destination<'o> {
    Output(&'o mut dyn Write),
    Merger(SyncSender<Result<Batch>>),
}

/// Where one thread's lines go.
pub(crate) struct Sink<'o> {
    batch: Batch,
    time: Time,
    destination: Destination<'o>,
}

impl<'o> Sink<'o> {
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

/// The merger's end of one thread.
struct Source {
    batches: Receiver<Result<Batch>>,
    batch: Batch,
    next: usize,
}

impl Source {
    /// Prints the text that was due, and returns when the next is.
    fn print_next(&mut self, out: &mut dyn Write) -> Result<Option<Time>> {
        if let Some(&(_, end)) = self.batch.ends.get(self.next) {
            let start = self.batch.ends[..self.next].last().map_or(0, |(_, end)| *end);
            out.write_all(&self.batch.text[start..end])?;
            self.next += 1;
        }
        if self.next == self.batch.ends.len() {
            let Ok(batch) = self.batches.recv() else { return Ok(None) };
            (self.batch, self.next) = (batch?, 0);
        }
        Ok(self.batch.ends.get(self.next).map(|(time, _)| *time))
    }
}

impl<'t> Selection<'t> {
    pub(crate) fn list(
        &self,
        order: Order,
        out: &mut dyn Write,
        list_thread: impl Fn(&'t Thread, &mut Sink) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads: Vec<&Thread> = self.threads().collect();
        let fill = |thread, sink: &mut Sink| list_thread(thread, sink).and_then(|()| Ok(sink.flush()?));
        if order == Order::Thread || threads.len() == 1 {
            let mut sink = Sink::new(Destination::Output(out));
            return threads.into_iter().try_for_each(|thread| fill(thread, &mut sink));
        }
        let mut due = BinaryHeap::new();
        for (index, thread) in threads.iter().enumerate() {
            let markers = self.trace().chunks_of(thread.id).first().map(|chunk| self.trace().markers(chunk));
            let start = markers.transpose()?.and_then(|markers| Some(markers.first()?.time));
            due.push(Reverse((start.unwrap_or_default(), index)));
        }
        // A walk cannot pause, so each has a thread of its own for as long as the traced thread lived.
        thread::scope(|scope| {
            let mut sources: Vec<Option<Source>> = threads.iter().map(|_| None).collect();
            while let Some(Reverse((_, index))) = due.pop() {
                let source = match &mut sources[index] {
                    Some(source) => source,
                    unstarted => {
                        let (sender, batches) = mpsc::sync_channel(1);
                        let (thread, fill) = (threads[index], &fill);
                        let walk = move || {
                            if let Err(error) =
                                fill(thread, &mut Sink::new(Destination::Merger(sender.clone())))
                            {
                                // Nobody listens if the listing has ended already.
                                sender.send(Err(error)).ok();
                            }
                        };
                        thread_builder().and_then(|builder| builder.spawn_scoped(scope, walk)).context(
                            "listing by time takes a thread for each traced thread that is alive, and `--order thread` \
                             takes none; cannot start another",
                        )?;
                        unstarted.insert(Source { batches, batch: Batch::default(), next: 0 })
                    }
                };
                match source.print_next(out)? {
                    Some(time) => due.push(Reverse((time, index))),
                    None => sources[index] = None,
                }
            }
            Ok(())
        })
    }
}
