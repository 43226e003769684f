//! The `ptrec` command.

fn main() {}
