// Total: 2050
#include "check.h"
_start:
    mov ecx, 1000               // 2 + 2 * 1000
    xor eax, eax
1:  inc eax
    loop 1b
    expect eax, 1000            // 3
    jrcxz 2f
    ud2
2:  mov ecx, 100                // 2 + 3 * 10
    xor eax, eax
3:  inc eax
    cmp eax, 10
    loopne 3b
    expect ecx, 90              // 3
    jrcxz 4f
    mov rcx, 1 << 32            // 3
    jrcxz 4f
    jecxz 5f
4:  ud2
5:  inc rcx                     // 4
    addr32 loop 4b
    inc ecx
    loope 4b
    finish
