//! Compiles the QEMU plugin, which the `vm` engine embeds. Stable Cargo cannot depend on a C library of its own making.

use std::env::var_os;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=emulator");
    let from_cargo = |name| var_os(name).expect("Cargo sets it");
    let status = Command::new(from_cargo("RUSTC"))
        .args(["emulator/lib.rs", "--crate-name=emulator", "--crate-type=cdylib", "--edition=2024"])
        .args(["-Copt-level=3", "-Ccodegen-units=1", "-Cpanic=abort", "-Cstrip=symbols", "-o"])
        .arg(Path::new(&from_cargo("OUT_DIR")).join("emulator.so"))
        .status()
        .expect("rustc runs");
    assert!(status.success(), "the QEMU plugin did not compile");
}
