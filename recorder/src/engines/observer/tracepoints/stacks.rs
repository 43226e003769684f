//! What a tracepoint's samples hold.

use perf_event::{Builder, SampleFlag};
use perf_event_open_sys::bindings::{PERF_REG_X86_BP, PERF_REG_X86_IP, PERF_REG_X86_SP};
use ptrec_raw::perf::RecordFormat;

use crate::perf::events::records;

/// The registers that unwinding begins with, in the order in which a sample holds them.
const UNWIND_REGISTERS: u64 = 1 << PERF_REG_X86_BP | 1 << PERF_REG_X86_SP | 1 << PERF_REG_X86_IP;
/// How much of the user's stack each sample holds. More would reach further callers, and fill the rings sooner.
const STACK_BYTES: u32 = 16 << 10;
/// The most that a tracepoint's record and the kernel's call chain take.
const LONGEST_PLAIN_SAMPLE: u64 = 10 << 10;

/// Which stacks each sample has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SampledStacks {
    #[default]
    None,
    Kernel,
    /// The kernel's and the user's.
    Both,
}

impl SampledStacks {
    /// Has an event write a sample for every hit.
    pub fn set_up(self, event: &mut Builder) {
        event.include_kernel().sample_period(1).sample(self.fields()).exclude_callchain_user(true);
        if self == Self::Both {
            event.sample_regs_user(UNWIND_REGISTERS).sample_stack_user(STACK_BYTES);
        }
    }

    pub fn format(self) -> RecordFormat {
        records::format(self.fields(), UNWIND_REGISTERS)
    }

    pub fn longest_sample(self) -> u64 {
        LONGEST_PLAIN_SAMPLE + if self == Self::Both { STACK_BYTES.into() } else { 0 }
    }

    fn fields(self) -> SampleFlag {
        // Without the period, a tracepoint that counts nanoseconds writes a sample for each.
        let plain = SampleFlag::RAW | SampleFlag::PERIOD;
        match self {
            Self::None => plain,
            Self::Kernel => plain | SampleFlag::CALLCHAIN,
            Self::Both => plain | SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER,
        }
    }
}
