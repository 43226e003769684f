// Operands that every CPU has, and that valgrind refuses or counts in a way of its own.
#include "known.h"
#define HIGH 0x234500000000
    mov r10d, 0x32                                      // mmap: private, fixed and anonymous
    movabs rdi, HIGH
    mov esi, 4096
    mov edx, 3
    mov eax, 9
    syscall
BEGIN
// The segments' bases as they are at that moment, with all 64 bits.
    SYSCALL(158, 0x1002, offset area + 0x1000, 0)
    SYSCALL(158, 0x1001, offset area + 0x2000, 0)
    mov ebx, 2
1:  mov eax, fs:[8]                         READS(area + 0x1008, 4) NEXT_TIME READS(HIGH + 8, 4)
    mov eax, gs:[8]                         READS(area + 0x2008, 4) NEXT_TIME READS(HIGH + 24, 4)
    movabs rsi, HIGH
    mov edi, 0x1002
    mov eax, 158
    syscall
    add rsi, 16
    mov edi, 0x1001
    mov eax, 158
    syscall
    dec ebx
    jnz 1b
    movabs rdx, 0x7700000020
    mov eax, fs:[edx]                       READS(HIGH + 0x20, 4)
    mov gs:[edx + edx], al                  WRITES(HIGH + 0x50, 1)
    movabs eax, [HIGH + 4]                  READS(HIGH + 4, 4)
    movabs eax, gs:[4]                      READS(HIGH + 20, 4)
    push fs:[8]                             READS(HIGH + 8, 8) WRITES(top - 8, 8)
    pop gs:[8]                              READS(top - 8, 8) WRITES(HIGH + 24, 8)
    mov qword ptr gs:[0], offset 1f         WRITES(HIGH + 16, 8)
    call gs:[0]                             READS(HIGH + 16, 8) WRITES(top - 8, 8)
1:  pop rax                                 READS(top - 8, 8)
    .byte 0x64; lea rax, [8]                // FS

// A prefix changes the segment of a string's source, and never that of its destination.
    mov esi, 8
    mov edi, offset area
    fs movsb                                READS(HIGH + 8, 1) WRITES(area, 1)
    mov ecx, 6
    rep movs word ptr es:[rdi], word ptr gs:[rsi] READS_UP(HIGH + 25, 6, 2) WRITES_UP(area + 1, 6, 2)

// With 32-bit addresses, the count is ECX.
    movabs rcx, 0x100000000
    lea rdi, [rcx + area]
    addr32 rep stosb
    movabs rcx, 0x100000007
    lea rdi, [rcx + area]
    addr32 rep stosd                        WRITES_UP(area + 7, 7, 4)
    mov esi, offset area
    mov ecx, 5
    rep lodsq                               READS_UP(area, 5, 8)
    mov edi, offset area
    mov ecx, 60000
    xor eax, eax
    rep stosb                               WRITES_UP(area, 60000, 1)

// `pop` finds its destination after it has moved RSP.
    push rax                                WRITES(top - 8, 8)
    pop [rsp]                               READS(top - 8, 8) WRITES(top, 8)
    push ax                                 WRITES(top - 2, 2)
    pop word ptr [rsp - 8]                  READS(top - 2, 2) WRITES(top - 8, 2)
    push word ptr [rsp]                     READS(top, 2) WRITES(top - 2, 2)
    pop ax                                  READS(top - 2, 2)
    mov ebx, offset area
    push [ebx]                              READS(area, 8) WRITES(top - 8, 8)
    pop [ebx]                               READS(top - 8, 8) WRITES(area, 8)

// A nested procedure's `enter` copies the frame pointers of those around it.
    mov ebp, offset area + 64
    enter 16, 1                             WRITES(top - 8, 8) WRITES(top - 16, 8)
    leave                                   READS(top - 8, 8)
    enter 0, 3                              READS(area + 56, 8) READS(area + 48, 8) \
        WRITES(top - 8, 8) WRITES(top - 16, 8) WRITES(top - 24, 8) WRITES(top - 32, 8)
    leave                                   READS(top - 8, 8)

// AL is an index without a sign.
    mov rax, -2
    xlatb                                   READS(area + 254, 1)
    mov ebx, 8
    mov al, 3
    gs xlatb                                READS(HIGH + 27, 1)

// A bit's number in a register has a sign, and moves the operand by whole words. An immediate one does not.
    mov ebx, offset area + 0x1000
    mov r11d, 200
    bt [rbx], r11                           READS(area + 0x1018, 8)
    bts [rbx], r11d                         CHANGES(area + 0x1018, 4)
    mov ecx, -1
    btr [rbx], ecx                          CHANGES(area + 0xffc, 4)
    mov ecx, 0x1ffef
    btc [rip + area + 0x1000], cx           CHANGES(area + 0xffc, 2)
    mov rax, -65
    bt [rbx + 1], rax                       READS(area + 0xff1, 8)
    bt dword ptr [rbx], 200                 READS(area + 0x1000, 4)

// Masked stores, with the mask in the bytes' signs.
    mov edi, offset area
    movdqu xmm1, [mask]                     READS(mask, 16)
    maskmovdqu xmm0, xmm1                   WRITES_UP(area, 2, 1) WRITES(area + 3, 1) WRITES_UP(area + 7, 3, 1) WRITES(area + 15, 1)
    pxor xmm1, xmm1
    maskmovdqu xmm0, xmm1
    movq mm3, [mask]                        READS(mask, 8)
    maskmovq mm0, mm3                       WRITES_UP(area, 2, 1) WRITES(area + 3, 1) WRITES(area + 7, 1)
    emms

// A prefetch never faults.
    mov ebx, offset area
    prefetcht0 [rbx + 1]                    PREFETCHES(area + 1)
    prefetcht1 [rip + area]                 PREFETCHES(area)
    prefetcht2 fs:[8]                       PREFETCHES(HIGH + 8)
    movabs r11, 0x8123456789abcdef
    prefetchnta [r11]                       PREFETCHES(0x8123456789abcdef)
    prefetchw [0]                           PREFETCHES(0)
    clflush [rbx + 65]                      FLUSHES(area + 65)
    mfence

    fxsave64 [rbx]                          MAY_WRITE(area, 416)
    fxrstor64 [rbx]                         MAY_READ(area, 416)
    fnstenv [rbx]                           WRITES(area, 28)
    fldenv [rbx]                            READS(area, 28)

// What the kernel writes is not recorded.
    SYSCALL(63, offset area, 0, 0)          // uname
END

.data
mask: .byte 0x80, 0xff, 0x7f, 0x81, 0, 1, 0x40, 0x80, 0x80, 0x80, 0, 0, 0, 0, 0, 0xc0
