//! Who owns and may read the files that ptrec's commands write.
//!
//! Recordings, traces and exports hold code, syscall arguments and kernel addresses, so only their owner may read them.
//! Under sudo, that owner is the user who ran sudo, who can then convert and report without it. The recording's writer
//! and the commands' other output both follow these rules, and this crate lies below both.
//!
//! This crate is internal to ptrec and promises no stable interface.
#![forbid(unsafe_code)]

mod owner;
mod partial;
mod private;

pub use owner::{hand_over, sudo_user};
pub use partial::{PARTIAL_PREFIX, PARTIAL_SUFFIX, is_partial};
pub use private::{PathError, PrivateFolder};
