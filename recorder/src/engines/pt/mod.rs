//! The `pt` engine: Intel PT hardware, through Linux's perf interface. `docs/pt-engine.md` describes it.
//!
//! Each thread has a PT event of its own, so its packets need no cutting by context switches, and an ordinary user may
//! have them. The supervisor calls `engine` at ptrace's stops. Three threads form the pipeline that `perf` describes:
//! the `drainer` empties the rings, the `copier` keeps the code that they mention, and the writer takes the packets.

mod address_filter;
mod copier;
mod drainer;
mod engine;
mod settings;

pub use engine::Pt;
pub use settings::PtSettings;
