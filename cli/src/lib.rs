//! What ptrec's three commands share: typed values, messages, progress bars, output files and resource limits.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![deny(unsafe_code)]

mod files;
mod limits;
mod memory;
mod terminal;
mod threads;
mod values;

pub use files::{create_private, partial_file, replace_file, replace_folder, write_file};
pub use limits::fail_at_file_size_limit;
pub use memory::{Allocator, MemoryReserve, keep_freed_memory, release_freed_memory};
pub use terminal::{
    counted, file_size, grouped, is_closed_pipe, nearest_names, printable, progress_bar, report_error, say,
    shell_word,
};
pub use threads::{affordable_workers, start_thread_pool, thread_builder};
pub use values::{parse_address, parse_count, parse_cpus, parse_duration, parse_size};
