//! What `--check` says about the `vm` engine, given stand-ins for its kernel and its QEMU. No guest boots here.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::support::guest::Guest;
use crate::support::{Outcome, binary, run, skip};

/// Writes a kernel that has all that the guest needs built in. `image` is relative to `root`.
fn write_kernel(root: &Path, image: &str, modules: &str, release: &str) {
    // The boot protocol's header has a magic number, and then says where the version's text is.
    let mut bytes = vec![0; 0x300];
    bytes[0x202..0x206].copy_from_slice(b"HdrS");
    bytes[0x20e..0x210].copy_from_slice(&0x100u16.to_le_bytes());
    bytes.extend(format!("{release} (a stand-in)\0").as_bytes());

    let (image, modules) = (root.join(image), root.join(modules).join(release));
    for folder in [image.parent().unwrap(), &modules] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(image, bytes).unwrap();
    fs::write(modules.join("modules.order"), "").unwrap();
    let built_in = "virtio_pci.ko\nvirtio_console.ko\n9pnet_virtio.ko\n9p.ko\noverlay.ko\n";
    fs::write(modules.join("modules.builtin"), built_in).unwrap();
}

fn check(guest: &Guest, options: &[&str]) -> Outcome {
    let mut command = guest.command(binary("ptrec"), &["--check", "--engine", "vm"]);
    run(command.args(options).env("XDG_CACHE_HOME", guest.path("cache")).env_remove("PTREC_VM_KERNEL"))
}

#[track_caller]
fn assert_reports(outcome: Outcome, status: i32, text: &str) {
    let report = outcome.exits_with(status).text();
    assert!(report.contains(text), "no {text:?} in:\n{report}");
}

#[test]
fn a_kernel_is_found_in_each_layout_of_its_packages() {
    let Some(guest) = Guest::new() else { return };
    let layouts = [
        ("6.9.0-a", "boot/vmlinuz-6.9.0-a", "lib/modules"),
        ("6.10.0-b", "usr/lib/modules/6.10.0-b/vmlinuz", "usr/lib/modules"),
        ("6.11.0-c", "boot/vmlinuz-6.11.0-c", "usr/lib/modules"),
        ("7.0.0-d", "lib/modules/7.0.0-d/vmlinuz", "lib/modules"),
    ];
    let has_installed_kernel = check(&guest, &[]).status == 0;
    if has_installed_kernel {
        skip::machine_lacks("a /boot without a usable kernel, so the search of the cache is not tested");
    }
    let root = guest.path("cache/ptrec/kernel");
    for (release, image, modules) in layouts {
        write_kernel(&root, image, modules, release);
        let (image, wanted) = (root.join(image), format!("with Linux {release}"));
        assert_reports(check(&guest, &["--vm-kernel", image.to_str().unwrap()]), 0, &wanted);
        if !has_installed_kernel {
            assert_reports(check(&guest, &[]), 0, &wanted);
        }
    }
    let image = root.join(layouts[0].1);
    let with_disk = ["--vm-kernel", image.to_str().unwrap(), "--vm-disk", "ext4"];
    assert_reports(check(&guest, &with_disk), 125, "no module virtio_blk");
}

#[test]
fn check_says_no_to_a_qemu_that_does_not_load_the_plugin() {
    let Some(guest) = Guest::new() else { return };
    let real = guest.run("sh", &["-c", "command -v qemu-system-x86_64"]).success().text();
    let stand_ins = [
        ("echo 'this QEMU does not export the function cpu_interrupt' >&2; exit 1", "function cpu_interrupt"),
        ("exit 0", "does not start"),
        // The real one refuses a plugin that declares a version of the interface from the future.
        (&format!("PTREC_PLUGIN_INTERFACE=999 exec '{}' \"$@\"", real.trim()), "API version 999"),
    ];
    for (behaviour, cause) in stand_ins {
        let script = format!(
            "#!/bin/sh\n[ $1 = --version ] && echo QEMU emulator version 7.2.0 && exit\n{behaviour}\n"
        );
        // A shell writes it, since a file that this process held open during another test's fork could not be run.
        guest.run("sh", &["-c", "printf %s \"$0\" >bin/qemu-system-x86_64", &script]).success();
        fs::set_permissions(guest.path("bin/qemu-system-x86_64"), fs::Permissions::from_mode(0o755)).unwrap();
        let mut command = guest.command(binary("ptrec"), &["--check", "--engine", "vm"]);
        assert_reports(run(command.env("PATH", guest.path("bin"))), 125, cause);
    }
}
