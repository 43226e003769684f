//! Opening perf events.

use std::io;
use std::os::fd::AsRawFd;

use perf_event::events::{Event, Software};
use perf_event::{Builder, Clock, Counter};
use ptrec_raw::Tid;

use super::record::STAMP;
use crate::perf::pmu::{Pmu, Wishes};

const SET_OUTPUT: libc::Ioctl = 0x2405;

/// Events that share a ring must agree on the clock, and on what ends each record.
pub fn builder(event: impl Event) -> Builder<'static> {
    let mut builder = Builder::new(event);
    builder.enabled(true).sample(STAMP).sample_id_all(true);
    builder.clockid(Clock::MONOTONIC);
    builder
}

/// What an event observes.
#[derive(Clone, Copy, Debug)]
pub enum Subject {
    Thread(Tid),
    Cpu(u32),
    /// A thread and all that it goes on to start, while they are on one CPU.
    Family(Tid, u32),
}

impl From<Tid> for Subject {
    fn from(tid: Tid) -> Self {
        Self::Thread(tid)
    }
}

impl Subject {
    pub fn builder(self, event: impl Event) -> Builder<'static> {
        let mut builder = builder(event);
        match self {
            Self::Thread(tid) => builder.observe_pid(tid.0),
            Self::Cpu(cpu) => builder.any_pid().one_cpu(cpu as usize),
            Self::Family(tid, cpu) => builder.observe_pid(tid.0).one_cpu(cpu as usize).inherit(true),
        };
        builder
    }
}

/// What PT is to trace, and how.
#[derive(Clone, Debug)]
pub struct Tracing {
    pub pmu: Pmu,
    pub wishes: Wishes,
    pub user: bool,
    pub kernel: bool,
}

impl Tracing {
    /// The event is disabled, because the driver starts only once it has a ring.
    pub fn open(&self, subject: Subject, ring_bytes: u64) -> io::Result<Counter> {
        let mut builder = subject.builder(Software::DUMMY);
        builder.attrs_mut().type_ = self.pmu.event_type;
        builder.attrs_mut().config = self.pmu.config(self.wishes, ring_bytes);
        builder.enabled(false).exclude_user(!self.user).exclude_kernel(!self.kernel);
        builder.sample_period(1).aux_watermark((ring_bytes / 4) as u32).build()
    }
}

/// A thread's mappings, names, children and context switches. They go into the ring of `owner`.
///
/// It is an event of its own because the PT event gets disabled when its ring is full.
pub fn open_sideband(tid: Tid, owner: Option<&Counter>) -> io::Result<Counter> {
    let mut builder = builder(Software::DUMMY);
    // Data mappings show when generated code becomes writable again.
    builder.observe_pid(tid.0).mmap(true).mmap2(true).mmap_data(true);
    redirected(builder.comm(true).comm_exec(true).task(true).context_switch(true).build()?, owner)
}

/// The changes that one CPU makes to the kernel's code, whichever process asked for them.
pub fn open_patch_watch(cpu: usize) -> io::Result<Counter> {
    builder(Software::DUMMY).any_pid().one_cpu(cpu).text_poke(true).ksymbol(true).wakeup_watermark(1).build()
}

/// An event that records nothing, but needs permission to observe the kernel.
pub fn open_kernel_dummy() -> io::Result<Counter> {
    builder(Software::DUMMY).include_kernel().build()
}

pub fn read_tracefs(file: &str) -> io::Result<String> {
    let read = |tracefs| std::fs::read(format!("{tracefs}/{file}"));
    let bytes =
        read("/sys/kernel/tracing").or_else(|error| read("/sys/kernel/debug/tracing").or(Err(error)))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

pub fn redirected(event: Counter, owner: Option<&Counter>) -> io::Result<Counter> {
    // SAFETY: this request takes a descriptor, and touches no memory.
    let failed = owner
        .is_some_and(|owner| unsafe { libc::ioctl(event.as_raw_fd(), SET_OUTPUT, owner.as_raw_fd()) } != 0);
    if failed { Err(io::Error::last_os_error()) } else { Ok(event) }
}
