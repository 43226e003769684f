//! Converts a recording into a trace.
#![forbid(unsafe_code)]

use ptrec_cli::Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator { command: "raw2trace", status: 1 };

fn main() -> std::process::ExitCode {
    ALLOCATOR.explain_panics();
    ptrec_convert::main()
}
