// Runs eight versions of one instruction, with enough syscalls between them to fill a frame. Link it with -N.
    .intel_syntax noprefix
    .globl _start
    .type _start, @function
_start:
    mov ebx, 8
1:  mov [rip + changing + 1], bl
    call changing
    mov ebp, 1500
2:  mov eax, 39                 // getpid
    syscall
    dec ebp
    jnz 2b
    dec ebx
    jnz 1b
    mov eax, 60
    xor edi, edi
    syscall
    .size _start, . - _start

    .type changing, @function
changing:
    mov eax, 0
    ret
    .size changing, . - changing
