.intel_syntax noprefix
.section .note.GNU-stack, "", @progbits
.data
.globl begin, end
.balign 16
begin:
    push rbx
#include "../flow/rip_relative.h"
    pop rbx
    ret
.balign 16
7:  .quad 0, 0
8:  .quad 0
9:  .quad 0
end:
