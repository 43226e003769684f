// A little of everything that a trace holds: calls, loops, an indirect branch, syscalls and a signal.
    .intel_syntax noprefix
    .globl _start
    .type _start, @function
_start:
    mov eax, 13                 // rt_sigaction(SIGILL, &action, NULL, 8)
    mov edi, 4
    lea rsi, [rip + action]
    xor edx, edx
    mov r10d, 8
    syscall
    mov ebx, 5
1:  lea rax, [rip + work]
    call rax
    dec ebx
    jnz 1b
    mov eax, 3                  // close(-1), which fails
    mov edi, -1
    syscall
    ud2
    .size _start, . - _start

    .type work, @function
work:
    mov ecx, ebx
2:  call leaf
    loop 2b
    ret
    .size work, . - work

    .type leaf, @function
leaf:
    popcnt eax, ecx
    ret
    .size leaf, . - leaf

    .type handler, @function
handler:
    mov eax, 60
    xor edi, edi
    syscall
    .size handler, . - handler

action:
    .quad handler, 0x04000000, handler, 0
