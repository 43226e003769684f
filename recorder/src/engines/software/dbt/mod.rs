//! The dynamic binary translator of the `soft` engine. `docs/soft-engine.md` explains it, with an example.
//!
//! The translator lives in the supervisor. A traced process gets only shared memory: a code cache of translated
//! *fragments*, and for each thread its TLS slots and its log. A thread logs one number each time it leaves a fragment,
//! and the *packer* turns the logs into PT packets.
//!
//! Translated code keeps to three rules, which let a thread be stopped anywhere:
//!
//! - It never changes the flags, or any memory of the program's that the original would not.
//! - GS points at the thread's slots, and R11 into its log. The program's own values wait in the slots.
//! - Every instruction has a recovery point, which says where the program is and where its registers are.
//!
//! Each part uses only those above it:
//!
//! | Part | Job |
//! |---|---|
//! | [`runtime`] | what is in the traced process: slots, log, shared routines and the request protocol |
//! | [`pack`] | what each exit means, and turning logs into packets |
//! | [`translate`] | choosing a fragment's instructions, and emitting its code |
//! | [`cache`] | placing, linking and invalidating fragments |
//! | [`hot_paths`] | finding the paths that are worth a longer fragment |
//! | [`history`] | what earlier processes of the same program have run |
//! | [`translator`] | all of these for one address space, and look-ahead |
//! | [`dispatcher`] | which threads have a request |
//! | [`recovery`] | giving a stopped thread the program's own state |
//! | [`translated_thread`] | one thread's way into translated code, and its requests |

mod cache;
mod dispatcher;
mod history;
mod hot_paths;
mod pack;
mod recovery;
mod runtime;
mod seccomp;
mod translate;
mod translated_thread;
mod translator;

pub use cache::SpareMemory;
pub use dispatcher::Dispatcher;
pub use history::{Histories, ProgramHistory};
pub use translated_thread::{Served, TranslatedThread};
pub use translator::Translator;
