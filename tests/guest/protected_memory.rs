//! The supervisor on kernels whose `/proc/PID/mem` overrides page protections only for a tracer, or never.

use crate::support::guest::Guest;
use crate::support::skip;
use crate::{STATIC, convert, gaps};

#[test]
#[ignore = "it takes long under emulation; `make test-long` runs it"]
fn breakpoints_and_code_are_reached_after_the_first_thread_has_ended() {
    let Some(guest) = Guest::new() else { return };
    guest.compile("windows/first_thread_leaves.c", &STATIC);
    for (rule, can_read_all_code) in [("ptrace", true), ("never", false)] {
        let [own_code, recorded] = guest.shell_with(
            &["--vm-cpus", "1", "--vm-boot-options", &format!("proc_mem.force_override={rule}")],
            [
                // The shell tries to write one byte of its own code back.
                "me=/proc/$BASHPID; at=$((0x$(grep -m1 r-xp $me/maps | cut -d- -f1)))
                 dd bs=1 count=1 skip=$at if=$me/mem of=byte && dd bs=1 seek=$at conv=notrunc if=byte of=$me/mem",
                "ptrec --engine soft --start-at begin --stop-at end -- ./first_thread_leaves",
            ],
        );
        if own_code.status == 0 {
            return skip::machine_lacks("a guest kernel that knows proc_mem.force_override");
        }
        own_code.says("error writing").says("Input/output error");
        assert_eq!(recorded.success().text(), "finished\n");
        assert_eq!(gaps(&convert(&guest, "out")).is_empty(), can_read_all_code, "with {rule}");
    }
}
