//! Kernel tracepoints: which to record, and what their samples say.

mod choice;
mod hits;
mod kernel_names;
mod live;
mod unwind;

use std::ffi::CString;
use std::io;
use std::os::fd::AsRawFd;

use perf_event::{Builder, Counter, SampleFlag};
use ptrec_events::Tracepoint;
use ptrec_raw::perf::Layout;

use crate::perf::record;
pub use choice::choose;
pub use hits::Hits;
pub use live::Live;

const SET_FILTER: libc::Ioctl = 0x4008_2406;
/// How much of the user's stack each sample holds.
const STACK_BYTES: u32 = 16 << 10;
/// The most that a tracepoint's record and the kernel's call chain take.
const LONGEST_PLAIN_SAMPLE: u64 = 10 << 10;

/// A tracepoint that is to be recorded.
pub struct Chosen {
    pub tracepoint: Tracepoint,
    pub format: String,
    /// In the kernel's language.
    pub filter: Option<String>,
}

impl Chosen {
    pub fn apply_filter(&self, event: &Counter) -> io::Result<()> {
        let Some(filter) = &self.filter else { return Ok(()) };
        let text = CString::new(filter.as_str())?;
        // SAFETY: the request only reads a C string.
        let result = unsafe { libc::ioctl(event.as_raw_fd(), SET_FILTER, text.as_ptr()) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

/// Which stacks each sample has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stacks {
    #[default]
    None,
    Kernel,
    Both,
}

impl Stacks {
    pub fn set_up(self, event: &mut Builder) {
        event.include_kernel().sample_period(1).sample(self.parts()).exclude_callchain_user(true);
        if self == Self::Both {
            event.sample_regs_user(unwind::REGISTERS).sample_stack_user(STACK_BYTES);
        }
    }

    pub fn layout(self) -> Layout {
        record::layout(self.parts(), unwind::REGISTERS)
    }

    pub fn longest_sample(self) -> u64 {
        LONGEST_PLAIN_SAMPLE + if self == Self::Both { STACK_BYTES.into() } else { 0 }
    }

    fn parts(self) -> SampleFlag {
        // Without the period, a tracepoint that counts nanoseconds writes a sample for each.
        let plain = SampleFlag::RAW | SampleFlag::PERIOD;
        match self {
            Self::None => plain,
            Self::Kernel => plain | SampleFlag::CALLCHAIN,
            Self::Both => plain | SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER,
        }
    }
}
