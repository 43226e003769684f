//! Opening perf events, and parsing their records. The `perf_event` crate calls an open event a `Counter`.

mod open;
mod pmu;
pub mod records;
mod syscalls;

pub use open::{
    EventTarget, PtConfig, builder, open_kernel_dummy, open_sideband, open_text_poke, set_filter, set_output,
};
pub use pmu::{Pmu, PtTerms};
pub use syscalls::{SyscallSample, SyscallTracepoints};
