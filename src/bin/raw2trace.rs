//! Converts a recording into a trace.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    ptrec_convert::main()
}
