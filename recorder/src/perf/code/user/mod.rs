//! The code of one address space, kept up to date from `PERF_RECORD_MMAP2`.
//!
//! What is recorded for an executable mapping depends on who could change it:
//!
//! - A private mapping of a file refers to a copy of the file. Pages that the process has written, such as for text
//!   relocations, are compared with the file, and recorded as patches if they differ.
//! - Memory without a file that is not writable, as a JIT leaves it under W^X, is copied from the process.
//! - Writable or shared memory can change at any time without a record, so it is unknown. If the runtime writes a
//!   jitdump file, that fills it in at the end.
//!
//! The program is not stopped when it maps code, so a copy from its memory is taken a moment later, and by then the
//! program may have made the range writable again and changed it. Such a copy is therefore held back as *unconfirmed*.
//! It is recorded once all records up to the time of the copy have been seen, and none of them touched its range.
//! Otherwise the range is unknown.

mod history;
mod reader;
mod tracker;

pub use reader::AddressSpaceReader;
pub use tracker::UserCode;
