//! The `ptreport` command.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    ptrec_analyzers::main()
}
