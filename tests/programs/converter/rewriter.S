// Runs more versions of one instruction than two frames of the log can hold. Link it with -N.
    .intel_syntax noprefix
    .globl _start
    .type _start, @function
_start:
    mov ebx, 2500
1:  mov [rip + changing + 1], ebx
    call changing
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
