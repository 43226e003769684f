//! The ways to record.
//!
//! | Module | Records | Driven by |
//! |---|---|---|
//! | `software` | the `soft` and `step` engines | the supervisor, through [`interface::Engine`] |
//! | `pt` | the `pt` engine | the same |
//! | `observer` | whole machines and tracepoints, through perf events on each CPU | the session, as it stops no thread |
//! | `vm` | nothing itself: it runs a guest, in which another ptrec uses `pt` or the observer | the command |

pub mod interface;
pub mod observer;
pub mod only;
pub mod pt;
mod settings;
pub mod software;
pub mod vm;

pub use settings::EngineSettings;
