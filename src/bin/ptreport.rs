//! The `ptreport` command.

fn main() -> std::process::ExitCode {
    ptrec_analyzers::main()
}
