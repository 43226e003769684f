//! The `ptrec` command.
#![forbid(unsafe_code)]

use ptrec_cli::Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator { command: "ptrec", status: 125 };

fn main() -> std::process::ExitCode {
    ptrec_recorder::main()
}
