// Total: 524
#include "check.h"
_start:
    mov rbx, rsp                // 5 + 2
    push 1
    push 2
    call pop_two
    expect rsp, rbx
    call 1f                     // 3 + 2: a call to the next instruction
1:  pop rax
    lea rcx, [rip + 1b]
    expect rax, rcx
    call outer                  // 6: one return goes elsewhere, and the next to its caller
    mov ecx, 100                // 2 + 100 * 5: deeper than a decoder's stack
    call recurse
    nop
    finish
pop_two:
    ret 16
outer:
    call inner
    ud2
elsewhere:
    ret
inner:
    lea rax, [rip + elsewhere]
    mov [rsp], rax
    ret
recurse:
    dec ecx
    jz 1f
    call recurse
    nop
    ret
1:  nop
    nop
    ret
