//! What raw2trace says on standard error.

pub const COMMAND: &str = "raw2trace";

pub fn warn(message: impl std::fmt::Display) {
    ptrec_cli::say(COMMAND, format_args!("warning: {message}"));
}
