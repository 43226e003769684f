//! The `ptrec` command.

fn main() -> std::process::ExitCode {
    ptrec_recorder::main()
}
