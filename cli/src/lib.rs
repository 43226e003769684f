//! What ptrec's three commands share: typed values, messages, progress bars and output files.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![forbid(unsafe_code)]

mod files;
mod terminal;
mod values;

pub use files::{create_private, partial_file, replace_file, replace_folder, write_file};
pub use terminal::{
    counted, file_size, grouped, is_closed_pipe, nearest_names, printable, progress_bar, report_error, say,
    shell_word,
};
pub use values::{parse_address, parse_count, parse_cpus, parse_duration, parse_size};
