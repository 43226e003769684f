// Calls getpid COUNT times.
    .intel_syntax noprefix
    .globl _start
_start:
    mov ebx, COUNT
1:  mov eax, 39
    syscall
    dec ebx
    jnz 1b
    mov eax, 60
    xor edi, edi
    syscall
