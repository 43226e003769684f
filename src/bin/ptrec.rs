//! The `ptrec` command.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    ptrec_recorder::main()
}
