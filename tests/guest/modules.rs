//! Kernel modules that come and go while a program is recorded.

use std::fs;

use ptrec_trace::{Entry, GapCause, MarkerKind};

use crate::support::guest::Guest;
use crate::{STATIC, convert, gaps, walk};

/// Takes two modules of the guest's kernel, which is installed or else unpacked in the cache. Without its last byte a
/// module counts as unsigned, which spares the trace some 30 million instructions of checking the signature.
const UNPACK_MODULES: &str = "for name in msr cpuid; do
    for file in {,${XDG_CACHE_HOME:-~/.cache}/ptrec/kernel}/lib/modules/$(uname -r)/kernel/arch/x86/kernel/$name.ko*; do
        [ -f $file ] || continue
        case $file in *.xz) xz -dc;; *.zst) zstd -dc;; *) cat;; esac <$file | head -c -1 >/tmp/$name.ko
    done
done";

#[test]
fn modules_that_are_loaded_in_mid_run_equal_the_log_apart_from_gaps() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("guest/uses_modules.c", &STATIC);
    fs::create_dir(guest.path("log")).unwrap();
    let commands = [UNPACK_MODULES, "ptrec --kernel -- ./uses_modules /tmp/msr.ko /tmp/cpuid.ko"];
    let [_, recorded] = guest.shell_with(&["--vm-address-log", "log"], commands);
    recorded.success();
    let trace = convert(&guest, "out");
    assert!(gaps(&trace).iter().all(|cause| *cause == GapCause::UncertainCode), "{:?}", gaps(&trace));

    let mut stretches = vec![Vec::new()];
    walk(&trace, |thread, entry| match entry {
        Entry::Instruction(executed) if thread == 0 => {
            stretches.last_mut().unwrap().push(executed.instruction.address.0)
        }
        Entry::Marker(marker) if thread == 0 && matches!(marker.kind, MarkerKind::Gap(_)) => {
            stretches.push(Vec::new())
        }
        _ => {}
    });
    let log = fs::read_to_string(guest.path("log/0000")).unwrap();
    let log: Vec<u64> = log.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect();
    assert!(log.starts_with(&stretches[0]) && log.ends_with(stretches.last().unwrap()));
    let mut rest = log.as_slice();
    for (index, stretch) in stretches.iter().enumerate().filter(|(_, stretch)| !stretch.is_empty()) {
        let start = rest.windows(stretch.len()).position(|window| window == stretch);
        let start =
            start.unwrap_or_else(|| panic!("what follows gap {index}, at {:#x}, did not run", stretch[0]));
        rest = &rest[start + stretch.len()..];
    }
    // Filler has the addresses of the code that took its place, and so the log alone would not show it.
    assert_eq!(guest.json(&["grep", "int3", "out"])["matches"], 0);

    for (module, function) in [("msr", "msr_read*"), ("cpuid", "cpuid_read*")] {
        let profile = guest.json(&["profile", "--module", module, "--function", function, "out"]);
        // The first ten reads are a gap or have no names if a periodic search has happened to see the module half loaded.
        assert!((10..=20).contains(&profile["rows"][0]["calls"].as_u64().unwrap()), "{profile}");
    }
}
