// More packets than one chunk takes, and then a cycle of direct jumps until SIGALRM ends it.
    .intel_syntax noprefix
    .globl _start
_start:
    mov ebx, 280000
    lea rbp, [rip + 2f]
1:  jmp rbp
2:  dec ebx
    jnz 1b
    mov eax, 38                 // setitimer
    xor edi, edi
    lea rsi, [rip + timer]
    xor edx, edx
    syscall
3:  pause
    jmp 3b
timer: .quad 0, 0, 0, 30000
