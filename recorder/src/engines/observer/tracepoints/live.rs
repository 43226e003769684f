//! Prints tracepoints as they arrive.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use ptrec_events::{Tracepoint, line};
use ptrec_raw::perf::Stamp;
use ptrec_raw::{EventKind, TaskEventKind, Tid, TracepointHit};
use rustc_hash::FxHashMap;

use crate::perf::clock::Nanos;

pub struct Live {
    /// `None` once its reader has gone.
    out: Option<BufWriter<File>>,
    names: FxHashMap<Tid, String>,
}

impl Live {
    /// It has a descriptor of its own, because the supervisor lets go of those that it inherited.
    pub fn new() -> io::Result<Self> {
        let out = BufWriter::new(io::stdout().as_fd().try_clone_to_owned()?.into());
        Ok(Self { out: Some(out), names: FxHashMap::default() })
    }

    /// Follows threads' names.
    pub fn follow(&mut self, tid: Tid, news: &TaskEventKind) {
        let name = match news {
            TaskEventKind::Exec(name) | TaskEventKind::Thread(EventKind::Name(name)) => {
                String::from_utf8_lossy(name).into_owned()
            }
            TaskEventKind::Fork { parent_thread, .. } => {
                self.names.get(parent_thread).cloned().unwrap_or_default()
            }
            _ => return,
        };
        self.names.insert(tid, name);
    }

    pub fn print(&mut self, start: Nanos, stamp: Stamp, tracepoint: &Tracepoint, hit: &TracepointHit) {
        let idle = (stamp.tid == Tid(0)).then(|| format!("swapper/{}", stamp.cpu));
        let name = idle.as_ref().or(self.names.get(&stamp.tid)).map_or("", String::as_str);
        let mut text =
            line::event(stamp.time.saturating_sub(start.0), stamp.tid, name, &tracepoint.describe(hit));
        for (function, module) in hit.stack.iter().map(line::names) {
            text = text + "\n" + &line::call(&function, module);
        }
        self.write(|out| writeln!(out, "{text}"));
    }

    pub fn print_loss(&mut self) {
        self.write(|out| writeln!(out, "gap: kernel records lost"));
    }

    /// Returns whether anybody still reads.
    pub fn flush(&mut self) -> bool {
        self.write(BufWriter::flush);
        self.out.is_some()
    }

    fn write(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        self.out.take_if(|out| write(out).is_err());
    }
}
