//! Prints tracepoints as they arrive.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

use ptrec_events::{Tracepoint, line};
use ptrec_raw::perf::SampleId;
use ptrec_raw::{EventKind, TaskEventKind, Tid, TracepointHit};
use rustc_hash::FxHashMap;

use crate::perf::Nanos;

pub struct LivePrinter {
    /// `None` once its reader has gone.
    out: Option<BufWriter<File>>,
    names: FxHashMap<Tid, String>,
}

impl LivePrinter {
    /// It has a descriptor of its own, because the supervisor lets go of those that it inherited.
    pub fn new() -> io::Result<Self> {
        let out = BufWriter::new(io::stdout().as_fd().try_clone_to_owned()?.into());
        Ok(Self { out: Some(out), names: FxHashMap::default() })
    }

    /// Follows threads' names.
    pub fn follow_names(&mut self, tid: Tid, event: &TaskEventKind) {
        let name = match event {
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

    /// Prints a hit, with its time counted from `start`.
    pub fn print(&mut self, start: Nanos, id: SampleId, tracepoint: &Tracepoint, hit: &TracepointHit) {
        // Every CPU's idle thread has the id 0.
        let idle = (id.tid == Tid(0)).then(|| format!("swapper/{}", id.cpu));
        let name = idle.as_ref().or(self.names.get(&id.tid)).map_or("", String::as_str);
        let mut text = line::event(id.time.saturating_sub(start.0), id.tid, name, &tracepoint.describe(hit));
        for (function, module) in hit.stack.iter().map(line::names) {
            text = text + "\n" + &line::call(&function, module);
        }
        self.write(|out| writeln!(out, "{text}"));
    }

    pub fn print_loss(&mut self) {
        self.write(|out| writeln!(out, "gap: kernel records lost"));
    }

    pub fn flush(&mut self) {
        self.write(BufWriter::flush);
    }

    pub fn reader_has_gone(&self) -> bool {
        self.out.is_none()
    }

    fn write(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        if let Some(out) = &mut self.out
            && write(out).is_err()
        {
            self.out = None;
        }
    }
}
