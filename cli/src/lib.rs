//! What ptrec's three commands share: typed values, messages and progress bars.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![forbid(unsafe_code)]

mod terminal;
mod values;

pub use terminal::{
    file_size, grouped, is_closed_pipe, nearest_names, printable, progress_bar, report_error, say, shell_word,
};
pub use values::{parse_address, parse_count, parse_duration, parse_size};
