//! Opening perf events, and parsing their records. The `perf_event` crate calls an open event a `Counter`.

mod open;
mod pmu;
mod pt_config;
pub mod records;
mod syscalls;

pub use open::{
    EventTarget, builder, open_kernel_dummy, open_sideband, open_text_poke, set_filter, set_output,
};
pub use pmu::{Pmu, PtTerms};
pub use pt_config::PtConfig;
pub use syscalls::{SyscallSample, SyscallTracepoints};
