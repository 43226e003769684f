//! Source lines for kernel code, from a `vmlinux`.

use std::fs;

use crate::encoder::{FUP, TIP_PGE};
use crate::small_kernel::{BUILD_ID, KERNEL, Stream};

/// How far KASLR has moved the kernel.
const SLIDE: u64 = 0x1e0_0000;

#[test]
fn lines_come_from_the_vmlinux_with_the_kernels_build_id_and_from_no_other() {
    let mut stream = Stream::new("PLAIN_RETURN");
    stream
        .packet(TIP_PGE, "_start")
        .go("entry_SYSCALL_64 helper at_traced copy_data at_written at_sysret at_user");
    stream.packet(FUP, "at_user").disable().convert_thread(true);
    let scratch = stream.scratch;
    let link = |path: &str, build_id: &str| {
        fs::create_dir_all(scratch.path(path).parent().unwrap()).unwrap();
        let layout = format!("-Wl,--section-start=.kernel={:#x},--build-id=0x{build_id}", KERNEL - SLIDE);
        scratch.compile_as(path, "converter/small_kernel.S", &["-g", "-DPLAIN_RETURN", &layout])
    };
    let view = |folder: &str| {
        scratch
            .ptreport(&["view", "--space", "kernel", "--fields", "source", "--debug-dir", folder, "out"])
            .success()
    };

    let vmlinux = link("build/vmlinux", BUILD_ID);
    let mut addr2line = scratch.command("addr2line", &["-e", &vmlinux]);
    let addresses = scratch.addresses(&["--space", "kernel", "out"]);
    addr2line.args(addresses.iter().map(|address| format!("{:x}", address - SLIDE)));
    let expected = crate::support::run(&mut addr2line).success().text();
    assert!(expected.lines().count() > 10 && expected.lines().all(|line| line.contains("small_kernel.S:")));

    link("debian/usr/lib/debug/boot/vmlinux-6.1.0-1-amd64", "ff");
    link("debian/usr/lib/debug/boot/vmlinux-6.1.0-2-amd64", BUILD_ID);
    link("fedora/lib/modules/6.1.0/vmlinux", BUILD_ID);
    for folder in ["build", "build/vmlinux", "debian", "fedora"] {
        let found = view(folder);
        assert_eq!(found.text(), expected, "{folder}");
        assert!(!found.stderr.contains("ignored"), "{}", found.stderr);
    }

    link("other/vmlinux", "ff");
    let refused = view("other").says("other/vmlinux is not from the build").says(BUILD_ID);
    assert!(!refused.text().contains("small_kernel.S"));
}
