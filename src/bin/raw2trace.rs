//! Converts a recording into a trace.

fn main() -> std::process::ExitCode {
    ptrec_convert::main()
}
