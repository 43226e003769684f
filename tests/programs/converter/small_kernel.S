// The shape of Linux's entry code, scheduler and perf, for packets that a test makes up. It never runs.
// Labels that begin with `at_` are places inside functions. The thunks have names that no kernel uses.

#if defined(PLAIN_RETURN)
#define RETURN ret
#else
#define RETURN jmp leaves
#endif

    .globl _start
_start:
    mov $1, %eax
    syscall
at_user:
    jmp _start

    .section .kernel, "ax"
entry_SYSCALL_64:
    call do_syscall_64
at_sysret:
    sysretq
asm_sysvec_timer:
    call __schedule
at_iret:
    iretq

asm_fred_entrypoint_user:
    call fred_dispatch
at_eretu:
    .byte 0xf3, 0x0f, 0x01, 0xca
asm_fred_entrypoint_kernel:
    call fred_dispatch
at_erets:
    .byte 0xf2, 0x0f, 0x01, 0xca
fred_dispatch:
    cld
    jmp *%rax
exc_page_fault:
    cld
    RETURN
exc_int3:
    cld
    RETURN
fred_sysvec_timer:
    cld
    RETURN

do_syscall_64:
    call through_rax
at_traced:
    call through_rax
at_written:
    RETURN
perf_trace_sys_enter:
    cld
at_tracing:
    call through_rax
at_trace_done:
    RETURN
sys_write:
    call through_rax
at_rescheduled:
    call copy_data
at_copied:
    RETURN
copy_data:
    cld
    RETURN
helper:
    cld
    RETURN

__schedule:
    call __perf_event_task_sched_out
    call finish_task_switch
at_finished:
    RETURN
finish_task_switch:
    call __perf_event_task_sched_in
at_switched_in:
    cld
    RETURN
__perf_event_task_sched_out:
    call through_rax
    RETURN
pt_event_stop:
    cld
at_stop:
    wrmsr
    RETURN
__perf_event_task_sched_in:
    call through_rax
at_started:
    call through_rax
at_enabled:
    RETURN
pt_event_start:
    wrmsr
at_start:
    cld
    RETURN

through_rax:
    call 1f
    int3
1:  mov %rax, (%rsp)
    RETURN
leaves:
#if defined(RETURN_BY_CALL)
    call leaves_safely
    int3
leaves_safely:
    lea 8(%rsp), %rsp
#endif
    ret
end_of_text:
