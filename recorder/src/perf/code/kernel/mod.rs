//! The kernel's code: one copy at the start, and then every change.
//!
//! The kernel patches itself, at boot and whenever a tracepoint or static key is switched. So its text and its modules
//! are copied from `/proc/kcore`, and not from files. Each later patch is reported by a `PERF_RECORD_TEXT_POKE` with
//! its exact time, and each named BPF program by a `PERF_RECORD_KSYMBOL`. If such records were lost, the text is read
//! again, and what differs counts as patched at some time since the loss can have begun.
//!
//! The kernel is silent about modules, and about the filters of seccomp and sockets, which are in no list of symbols
//! either. All of these lie in the *module area*. So that area is *searched*: read page by page, and compared with what
//! it held before. That happens after each syscall that may have loaded code, every few seconds, and at the end.
//!
//! A search shows only that memory changed at some time since the search before. The whole area therefore begins as
//! unknown, which is a gap if it runs, and what a search finds counts from the earlier search on. Where other code may
//! have come and gone at the same address in between, the time between the two searches stays unknown.
//!
//! To keep searches cheap, pages are of three kinds. Those of the text and of copied modules change only by patches,
//! and are never searched. Those that had no room for code at the start mostly hold modules' data, which changes all
//! the time; only a *thorough* search, one with a reason to expect new code, reads them. Every search reads the rest.

mod kallsyms;
mod kcore;
mod pages;
mod tracker;

pub use kallsyms::Kallsyms;
pub use kcore::Kcore;
pub use tracker::{KernelCode, KernelCodeEvent};
