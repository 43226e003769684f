// Clears a pointer, loads it, keeps it on the stack across a call, and dies of it.
    .globl _start
_start:
    movq $0, pointer(%rip)
    mov pointer(%rip), %rbx
    call saves
    mov 8(%rbx), %eax

saves:
    push %rbx
    xor %ebx, %ebx
    pop %rbx
    ret

    .data
pointer: .quad 1
next: .quad 2
