# getpid, a close that fails, and exit, in straight code.
    .intel_syntax noprefix
    .globl _start
_start:
    mov eax, 39
    syscall
    mov eax, 3
    mov edi, -1
    syscall
    mov eax, 60
    xor edi, edi
    syscall
