// A stand-in for a kernel, with Linux's names for its entry points. It never really ran.
    .intel_syntax noprefix
    .globl entry_SYSCALL_64
entry_SYSCALL_64:
    swapgs
    call perf_syscall_enter
.Lafter_recorder:
    call rax
    swapgs
    sysretq
perf_syscall_enter:
    nop
    ret
do_work:
    nop
    ret
asm_exc_page_fault:
    cld
    iretq
asm_sysvec_apic_timer_interrupt:
    cld
    iretq
asm_int80_emulation:
    cld
    iretq
ret_from_fork:
    swapgs
    sysretq
run_guest:
    vmresume
vm_exit:
    ret
