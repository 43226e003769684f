// Total: 25
#include "check.h"
_start:
    .irp count, 0, 1, 1000000   // 3 * 6
    lea rdi, [rip + buffer]
    mov ecx, \count
    mov al, 7
    rep stosb
    expect rcx, 0
    .endr
    mov byte ptr [rdi - 3], 0   // 4
    lea rdi, [rip + buffer]
    dec rcx
    repe scasb
    finish
.bss
buffer: .skip 1000000
