// Makes one page of its own code writable, and then calls into that page often from one that it has already run.
.intel_syntax noprefix
.globl _start
_start:
    lea rdi, [rip + callee]
    mov esi, 4096
    mov edx, 7
    mov ebx, 100000
again:
    call callee
    cmp ebx, 99998              // By now the whole loop has been translated.
    jne 1f
    mov eax, 10                 // mprotect
    syscall
    jmp 2f
1:  nop
2:  dec ebx
    jnz again
    mov eax, 60
    xor edi, edi
    syscall

.balign 4096
callee:
    ret
.balign 4096
