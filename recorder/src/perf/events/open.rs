//! The calls of `perf_event_open`, and the ioctls on its descriptors.

use std::ffi::{CString, c_int};
use std::io;
use std::os::fd::AsRawFd;

use perf_event::events::{Event, Software};
use perf_event::{Builder, Clock, Counter};
use perf_event_open_sys::ioctls;
use ptrec_raw::Tid;

use super::records::SAMPLE_ID;

/// Begins every event of ours. Events that share a ring must agree on the clock, and on the `sample_id` of records.
pub fn builder(event: impl Event) -> Builder<'static> {
    let mut builder = Builder::new(event);
    builder.enabled(true).sample(SAMPLE_ID).sample_id_all(true);
    builder.clockid(Clock::MONOTONIC);
    builder
}

/// What an event observes: the arguments `pid` and `cpu` of `perf_event_open`, and the flag `inherit`.
#[derive(Clone, Copy, Debug)]
pub enum EventTarget {
    /// One thread, on any CPU.
    Thread(Tid),
    /// Every thread on one CPU.
    Cpu(u32),
    /// A thread and all that it goes on to start, while they are on one CPU.
    Inherited { tid: Tid, cpu: u32 },
}

impl EventTarget {
    pub fn builder(self, event: impl Event) -> Builder<'static> {
        let mut builder = builder(event);
        match self {
            Self::Thread(tid) => builder.observe_pid(tid.0),
            Self::Cpu(cpu) => builder.any_pid().one_cpu(cpu as usize),
            Self::Inherited { tid, cpu } => builder.observe_pid(tid.0).one_cpu(cpu as usize).inherit(true),
        };
        builder
    }
}

/// Opens an event for a thread's sideband: its mappings, names, children and context switches.
///
/// The PT event could report these too, but it gets disabled when its AUX area is full.
pub fn open_sideband(tid: Tid) -> io::Result<Counter> {
    let mut builder = EventTarget::Thread(tid).builder(Software::DUMMY);
    // Data mappings show when generated code becomes writable again.
    builder.mmap(true).mmap2(true).mmap_data(true);
    builder.comm(true).comm_exec(true).task(true).context_switch(true).build()
}

/// Opens an event for the changes that one CPU makes to the kernel's code, whichever process asked for them.
///
/// Each record wakes the drainer, because code that the kernel has made may soon be freed again.
pub fn open_text_poke(cpu: u32) -> io::Result<Counter> {
    EventTarget::Cpu(cpu).builder(Software::DUMMY).text_poke(true).ksymbol(true).wakeup_watermark(1).build()
}

/// Opens an event that records nothing, but needs permission to observe the kernel.
pub fn open_kernel_dummy() -> io::Result<Counter> {
    builder(Software::DUMMY).include_kernel().build()
}

/// `PERF_EVENT_IOC_SET_OUTPUT`: sends an event's records into the data ring of another.
pub fn set_output(event: &Counter, ring_owner: &Counter) -> io::Result<()> {
    // SAFETY: this request takes a descriptor, and touches no memory.
    checked(unsafe { ioctls::SET_OUTPUT(event.as_raw_fd(), ring_owner.as_raw_fd()) })
}

/// `PERF_EVENT_IOC_SET_FILTER`: sets a tracepoint's condition, or a PT event's address filters.
pub fn set_filter(event: &Counter, filter: &str) -> io::Result<()> {
    let filter = CString::new(filter)?;
    // SAFETY: this request only reads a C string, which outlives it.
    checked(unsafe { ioctls::SET_FILTER(event.as_raw_fd(), filter.as_ptr().cast_mut()) })
}

fn checked(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
