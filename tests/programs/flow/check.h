// For programs whose instruction totals are known by construction. Each says its total in a "Total:" comment.
.intel_syntax noprefix

// 2 instructions.
.macro expect a, b
    cmp \a, \b
    jne failed
.endm

// 3 instructions.
.macro finish
    xor edi, edi
    mov eax, 60
    syscall
failed:
    mov edi, 1
    mov eax, 60
    syscall
.endm

.text
.globl _start
