// The user code of the recordings whose packets were written by a program. It never really ran.
    .intel_syntax noprefix
    .globl _start
_start:
    mov eax, 39
    syscall
after_getpid:
    nop
faulting:
    mov rax, [rsp]
interrupted:
    ptwrite rax
    jmp rax
commits:
    xbegin fallback
    nop
commit:
    xend
aborts:
    xbegin fallback
    nop
aborted:
    nop
fallback:
    mov eax, 20
    int 0x80
after_int80:
    call rax
stretch:
    nop
    jmp rax
ioctl:
    mov eax, 16
    syscall
after_ioctl:
    nop
exit_group:
    mov eax, 231
    syscall
after_exit:
fork:
    mov eax, 57
    syscall
after_fork:
    jmp rax
execve:
    mov eax, 59
    syscall
after_execve:
cycle:
    jmp cycle
nameless:
    .byte 0xd5, 0x10, 0x01, 0xc0
    jmp rax
invalid:
    .fill 16, 1, 0x66            // Longer than an instruction may be.
trap:
    int3
after_trap:
    jmp rax
many_blocks:
    .rept 16
    jmp rax
    .endr
