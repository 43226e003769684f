// Total: 1007
#include "check.h"
_start:
    xor ebx, ebx                // 2
    xor ebp, ebp
next:
    mov eax, ebx                // 100 * (6 + 4)
    and eax, 3
    lea rdx, [rip + table]
    movsxd rax, dword ptr [rdx + 4 * rax]
    add rax, rdx
    notrack jmp rax
    .irp n, 0, 1, 2, 3
    // All four share the low sixteen bits of their addresses.
    .balign 65536
case\n:
    add ebp, \n
    inc ebx
    cmp ebx, 100
    jne next
    .endr
    expect ebp, 150
    finish
.section .rodata
table: .long case0 - table, case1 - table, case2 - table, case3 - table
