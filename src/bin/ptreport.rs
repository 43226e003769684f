//! The `ptreport` command.
#![forbid(unsafe_code)]

use ptrec_cli::Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator { command: "ptreport", status: 1 };

fn main() -> std::process::ExitCode {
    ALLOCATOR.explain_panics();
    ptrec_analyzers::main()
}
