// Instructions that a fault interrupts. A `rep` retires once, with all of its turns, or else not at all.
#include "known.h"
#define GUARD (area + 0x2000)
#define PROTECT(how) SYSCALL(10, offset GUARD, 4096, how)
#define ON_FAULT(handler) PROTECT(0); mov qword ptr [on_fault], offset handler WRITES(on_fault, 8)
BEGIN
// A faulting instruction has no accesses, not even those that came before the fault.
    ON_FAULT(1f)
    mov ebx, offset GUARD
    mov eax, [rbx - 8]                      READS(GUARD - 8, 4)
    push [rbx]                              NEVER_RETIRES
1:  mov esp, offset GUARD + 8
    ON_FAULT(1f)
    push [rbx - 8]                          NEVER_RETIRES
1:  mov esp, offset GUARD + 8
    ON_FAULT(1f)
    call failed                             NEVER_RETIRES
1:  mov esp, offset top

// One that is tried again has them once.
    ON_FAULT(allow)
    lea r11, [rbx - 2]
    add [r11], eax                          CHANGES(GUARD - 2, 4)
    ON_FAULT(allow)
    mov r11, rbx
    mov r11, [r11]                          READS(GUARD, 8)

// A `rep` that goes on: in its middle, at its first turn, at its last, and downwards.
    ON_FAULT(allow)
    mov esi, offset area
    mov edi, offset GUARD - 800
    mov ecx, 300
    rep movsq                               READS_UP(area, 300, 8) WRITES_UP(GUARD - 800, 300, 8)
    ON_FAULT(allow)
    mov edi, offset GUARD
    mov ecx, 20
    rep stosb                               WRITES_UP(GUARD, 20, 1)
    ON_FAULT(allow)
    mov edi, offset GUARD - 4
    mov ecx, 3
    rep stosw                               WRITES_UP(GUARD - 4, 3, 2)
    ON_FAULT(allow)
    mov esi, offset GUARD + 4096 + 40
    mov edi, offset area + 400
    mov ecx, 50
    std
    rep movsd                               READS_DOWN(GUARD + 4096 + 44 - 200, 50, 4) WRITES_DOWN(area + 204, 50, 4)
    cld
    ON_FAULT(allow)
    mov esi, offset GUARD - 30
    mov edi, esi
    mov ecx, 70
    repe cmpsb                              READS_UP(GUARD - 30, 70, 1) READS_UP(GUARD - 30, 70, 1)

// One that is abandoned, as by `longjmp`.
    ON_FAULT(1f)
    mov edi, offset GUARD - 100
    mov ecx, 200
    rep stosb                               NEVER_RETIRES
1:  mov esp, offset top

// The next run of an abandoned one has only its own turns, even if it begins where the other had stopped.
    ON_FAULT(1f)
    mov edi, offset GUARD - 100
    mov ecx, 200
2:  rep stosb                               WRITES_UP(GUARD, 90, 1)
    jmp 3f
1:  mov esp, offset top
    PROTECT(3)
    mov edi, offset GUARD
    mov ecx, 90
    jmp 2b
3:

// A handler runs the very `rep` that it has interrupted, as it may with `memset`.
    ON_FAULT(1f)
    mov edi, offset GUARD - 64
    mov ecx, 100
    mov ebp, offset 3f
2:  rep stosb                               WRITES_UP(area, 9, 1) NEXT_TIME WRITES_UP(GUARD - 64, 100, 1)
    jmp rbp
1:  mov edi, offset area
    mov ecx, 9
    mov ebp, offset allow
    jmp 2b
3:

// A handler returns to another place, and that leads to the `rep` again.
    ON_FAULT(1f)
    mov edi, offset GUARD - 64
    mov ecx, 100
2:  rep stosb                               WRITES_UP(area, 11, 1)
    jmp 3f
1:  mov SAVED_RIP, offset 4f                UNCHECKED
    SIGRETURN
4:  mov edi, offset area
    mov ecx, 11
    jmp 2b
3:

// A handler gives a load another address. Registers that were followed up to the fault no longer hold.
    ON_FAULT(1f)
    mov edi, offset GUARD - 8
    mov eax, [rdi]                          READS(GUARD - 8, 4)
    add rdi, 8
    mov eax, [rdi]                          READS(area + 40, 4)
    mov eax, [rdi + 4]                      READS(area + 44, 4)
    jmp 3f
1:  mov SAVED_RDI, offset area + 40         UNCHECKED
    SIGRETURN
3:

#ifdef GATHERS
// A gather clears the mask's bits as it goes. Those of the elements before the fault are accesses all the same.
    ON_FAULT(allow)
    vmovdqu xmm1, [indexes]                 READS(indexes, 16)
    vpcmpeqd xmm2, xmm2, xmm2
    vpgatherdd xmm0, [rbx + 4 * xmm1], xmm2 READS(GUARD - 8, 4) READS(GUARD - 4, 4) READS(GUARD, 4) READS(GUARD - 12, 4)
    ON_FAULT(1f)
    vpcmpeqd xmm2, xmm2, xmm2
2:  vpgatherdd xmm0, [rbx + 4 * xmm1], xmm2 READS(GUARD - 12, 4)
    jmp 3f
1:  mov esp, offset top
    PROTECT(3)
    vmovdqu xmm1, [indexes]                 READS(indexes, 16)
    vpcmpeqd xmm2, xmm2, xmm2
    vpslldq xmm2, xmm2, 12
    jmp 2b
3:
#endif

#ifdef SCATTERS
    ON_FAULT(allow)
    vmovdqu xmm1, [indexes]                 READS(indexes, 16)
    mov eax, 0b1101
    kmovw k1, eax
    vpscatterdd [rbx + 4 * xmm1]{k1}, xmm0  WRITES(GUARD - 8, 4) WRITES(GUARD, 4) WRITES(GUARD - 12, 4)
#endif
END

allow:
    PROTECT(3)
    SIGRETURN

.data
indexes: .long -2, -1, 0, -3
