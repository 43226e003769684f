// A thread, a signal, a fork and an exec, each of which prints a line. It always runs the same instructions.
#include <sys/syscall.h>

.macro call_linux number
    mov $\number, %eax
    syscall
.endm

.macro print text
    .pushsection .rodata
.Ltext\@:
    .ascii "\text\n"
.Lend\@:
    .popsection
    mov $1, %edi
    lea .Ltext\@(%rip), %rsi
    mov $.Lend\@ - .Ltext\@, %edx
    call_linux SYS_write
.endm

.set SIGUSR1, 10
.set SIGCHLD, 17
.set SA_RESTORER, 0x4000000
// CLONE_VM, _FS, _FILES, _SIGHAND, _THREAD, _PARENT_SETTID and _CHILD_CLEARTID.
.set THREAD_FLAGS, 0x310f00

.text
.globl _start
_start:
    cmpq $1, (%rsp)
    jne after_exec
    // A SIGCHLD could interrupt wait4, which would then count twice.
    xor %edi, %edi
    lea only_sigchld(%rip), %rsi
    xor %edx, %edx
    mov $8, %r10d
    call_linux SYS_rt_sigprocmask

.type work, @function
.globl work
work:
    mov $THREAD_FLAGS, %edi
    lea stack_end(%rip), %rsi
    lea thread_id(%rip), %rdx
    mov %rdx, %r10
    call_linux SYS_clone
    test %eax, %eax
    jz thread
    lea thread_id(%rip), %rdi
    xor %esi, %esi
    mov %eax, %edx
    xor %r10d, %r10d
    call_linux SYS_futex

    mov $SIGUSR1, %edi
    lea action(%rip), %rsi
    xor %edx, %edx
    mov $8, %r10d
    call_linux SYS_rt_sigaction
    call_linux SYS_getpid
    mov %eax, %edi
    mov $SIGUSR1, %esi
    call_linux SYS_kill

    call_linux SYS_fork
    test %eax, %eax
    jz child
    mov %eax, %edi
    lea status(%rip), %rsi
    xor %edx, %edx
    xor %r10d, %r10d
    call_linux SYS_wait4
    cmpl $3 << 8, status(%rip)
    jne fail
    print "parent"
    mov $7, %edi
    call_linux SYS_exit_group

thread:
    print "thread"
    xor %edi, %edi
    call_linux SYS_exit

handler:
    print "handler"
    ret
restorer:
    call_linux SYS_rt_sigreturn

child:
    mov 8(%rsp), %rdi
    push $0
    push %rdi
    push %rdi
    mov %rsp, %rsi
    xor %edx, %edx
    call_linux SYS_execve
fail:
    ud2

after_exec:
    print "child"
    mov $3, %edi
    call_linux SYS_exit_group
.size work, . - work

.data
only_sigchld: .quad 1 << (SIGCHLD - 1)
action: .quad handler, SA_RESTORER, restorer, 0
thread_id: .long 0
status: .long 0
.bss
    .skip 4096
stack_end:
