// Forms of addressing, the stack, read-modify-write and strings: all that valgrind's lackey counts as we do.
#include "known.h"
    SYSCALL(158, 0x1002, offset area + 0x1000, 0)       // arch_prctl: FS
    SYSCALL(158, 0x1001, offset area + 0x2000, 0)       // and GS
BEGIN
// Base, index, scale and displacement.
    mov ebx, offset area
    mov esi, 3
    mov al, [rbx]                           READS(area, 1)
    mov ax, [rbx + 2]                       READS(area + 2, 2)
    mov eax, [rbx + rsi]                    READS(area + 3, 4)
    mov rax, [rbx + 2 * rsi + 0x1000]       READS(area + 0x1006, 8)
    mov [rbx + 4 * rsi - 1], ah             WRITES(area + 11, 1)
    mov [area + 8 * rsi], ax                WRITES(area + 24, 2)
    mov dword ptr [area + 4095], 0          WRITES(area + 4095, 4)
    mov qword ptr [rip + area + 8], 0       WRITES(area + 8, 8)
    cmp byte ptr [rip + area + 9], 1        READS(area + 9, 1)
    movabs rax, [area + 16]                 READS(area + 16, 8)
    movabs [area + 17], al                  WRITES(area + 17, 1)
    mov rsi, -2
    movzx eax, word ptr [rbx + 8 * rsi + 20] READS(area + 4, 2)
    movsxd rax, dword ptr [rbx]             READS(area, 4)

// Every register as base and as index, and one that its own load replaces.
    .irp register, rax, rcx, rdx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15
    lea \register, [rbx + 64]
    mov [\register + 8], \register          WRITES(area + 72, 8)
    mov \register, [\register + 8]          READS(area + 72, 8)
    cmp [\register], bl                     READS(area + 64, 1)
    sub \register, rbx
    mov \register, [rbx + 2 * \register]    READS(area + 128, 8)
    .endr
    mov r10, rbx
    mov r11d, 5
    mov ecx, 7
    mov [r10 + 4 * r11], rcx                WRITES(area + 20, 8)
    mov r11, [r10 + 4 * r11]                READS(area + 20, 8)
    mov [r11 + r10], r11d                   WRITES(area + 7, 4)
    mov [rsp + 8 * rcx], r11                WRITES(top + 56, 8)
    mov [rip + area], r11                   WRITES(area, 8)

// A 32-bit address ignores the upper halves, and wraps.
    movabs rdx, 0x123400000000
    add rdx, rbx
    mov rsi, -1
    mov eax, [edx + 4]                      READS(area + 4, 4)
    mov esi, esi
    mov eax, [edx + 4 * esi + 12]           READS(area + 8, 4)
    mov eax, [eip + area + 12]              READS(area + 12, 4)

// Segments. Only FS and GS have a base.
    mov esi, 16
    mov rax, fs:[0x28]                      READS(area + 0x1028, 8)
    mov fs:[-8], eax                        WRITES(area + 0xff8, 4)
    mov rax, gs:[rsi + 2 * rsi]             READS(area + 0x2030, 8)
    mov r11, -16
    inc dword ptr gs:[r11]                  CHANGES(area + 0x1ff0, 4)
    .byte 0x3e; mov eax, [rbx]              READS(area, 4)

// The stack.
    push rbx                                WRITES(top - 8, 8)
    push 1                                  WRITES(top - 16, 8)
    push [rbx]                              READS(area, 8) WRITES(top - 24, 8)
    push [rsp + 16]                         READS(top - 8, 8) WRITES(top - 32, 8)
    pop r11                                 READS(top - 32, 8)
    pop [r11 + 8]                           READS(top - 24, 8) WRITES(area + 8, 8)
    pop rcx                                 READS(top - 16, 8)
    push rsp                                WRITES(top - 16, 8)
    pop rsp                                 READS(top - 16, 8)
    pushfq                                  WRITES(top - 16, 8)
    popfq                                   READS(top - 16, 8)
    pop rax                                 READS(top - 8, 8)
    call 1f                                 WRITES(top - 8, 8)
    mov r11d, offset 2f
    call r11                                WRITES(top - 8, 8)
    mov qword ptr [rbx], offset 3f          WRITES(area, 8)
    call [rbx]                              READS(area, 8) WRITES(top - 8, 8)
    push offset 4f                          WRITES(top - 8, 8)
    call [rsp]                              READS(top - 8, 8) WRITES(top - 16, 8)
    mov qword ptr [rbx], offset 5f          WRITES(area, 8)
    jmp [rip + area]                        READS(area, 8)
1:  ret                                     READS(top - 8, 8)
2:  ret                                     READS(top - 8, 8)
3:  push rbp                                WRITES(top - 16, 8)
    mov rbp, rsp
    and rsp, -64
    push rax                                WRITES(top - 72, 8)
    leave                                   READS(top - 16, 8)
    ret                                     READS(top - 8, 8)
4:  ret 8                                   READS(top - 16, 8)
5:  enter 32, 0                             WRITES(top - 8, 8)
    push rax                                WRITES(top - 48, 8)
    leave                                   READS(top - 8, 8)

// Read-modify-write, and accesses that do not depend on the condition.
    mov qword ptr [rbx], 1                  WRITES(area, 8)
    add [rbx], rsi                          CHANGES(area, 8)
    add rsi, [rbx]                          READS(area, 8)
    test [rbx], esi                         READS(area, 4)
    not word ptr [rbx]                      CHANGES(area, 2)
    shl byte ptr [rbx], 3                   CHANGES(area, 1)
    lock or dword ptr [rbx], 1              CHANGES(area, 4)
    bts dword ptr [rbx], 9                  CHANGES(area, 4)
    mov r11, rbx
    xchg [r11], r11                         CHANGES(area, 8)
    mov rcx, rbx
    xadd [rcx + 8], ecx                     CHANGES(area + 8, 4)
    xor eax, eax
    cmpxchg [rbx], rsi                      CHANGES(area, 8)        // fails
    cmpxchg [rbx], rsi                      CHANGES(area, 8)        // succeeds
    lock cmpxchg8b [rbx]                    CHANGES(area, 8)
    lock cmpxchg16b [rbx]                   CHANGES(area, 16)
    cmp eax, eax
    cmove eax, [rbx]                        READS(area, 4)
    cmovne rax, [rbx + 8]                   READS(area + 8, 8)
    setne [rbx]                             WRITES(area, 1)
    mul qword ptr [rbx]                     READS(area, 8)
    imul ecx, [rbx], 3                      READS(area, 4)

// No access.
    lea rax, [rbx + 8 * rsi]
    lea rax, [rip + area]
    nop dword ptr [rax + rax]
    nop word ptr [0]

// Strings.
    mov esi, offset area
    mov edi, offset area + 0x100
    movsb                                   READS(area, 1) WRITES(area + 0x100, 1)
    lodsd                                   READS(area + 1, 4)
    stosq                                   WRITES(area + 0x101, 8)
    scasw                                   READS(area + 0x109, 2)
    mov ecx, 100
    rep movsw                               READS_UP(area + 5, 100, 2) WRITES_UP(area + 0x10b, 100, 2)
    rep movsq                               // RCX is now 0
    rep stosb
    mov [rdi], al                           WRITES(area + 0x10b + 200, 1)
    mov ecx, 1
    rep stosd                               WRITES(area + 0x10b + 200, 4)
    std
    mov esi, offset area + 0x100
    mov edi, offset area + 0x200
    movsq                                   READS(area + 0x100, 8) WRITES(area + 0x200, 8)
    mov ecx, 3
    rep movsd                               READS_DOWN(area + 0xf0, 3, 4) WRITES_DOWN(area + 0x1f0, 3, 4)
    mov ecx, 9
    rep stosb                               WRITES_DOWN(area + 0x1e4, 9, 1)
    rep stosb
    cld

// A comparison ends early, and has read the element that ends it.
    mov edi, offset text
    mov al, 'h'
    or rcx, -1
    repne scasb                             READS_UP(text, 8, 1)
    mov ecx, 2
    repne scasb                             READS_UP(text + 8, 2, 1)
    mov esi, offset text
    mov edi, offset other_text
    mov ecx, 10
    repe cmpsb                              READS_UP(text, 6, 1) READS_UP(other_text, 6, 1)

// x87, MMX and SSE.
    fld1
    fstp tbyte ptr [rbx]                    WRITES(area, 10)
    fld tbyte ptr [rbx]                     READS(area, 10)
    fadd dword ptr [rbx + 32]               READS(area + 32, 4)
    fistp word ptr [rbx]                    WRITES(area, 2)
    fnstcw [rbx]                            WRITES(area, 2)
    stmxcsr [rbx]                           WRITES(area, 4)
    ldmxcsr [rbx]                           READS(area, 4)
    movq mm0, [rbx]                         READS(area, 8)
    emms
    movaps xmm0, [rbx]                      READS(area, 16)
    movups [rbx + 1], xmm0                  WRITES(area + 1, 16)
    addss xmm0, [rbx]                       READS(area, 4)
    movhps [rbx], xmm0                      WRITES(area, 8)
    cvtdq2pd xmm0, [rbx]                    READS(area, 8)
    pinsrw xmm0, [rbx], 1                   READS(area, 2)
    movntdq [rbx], xmm0                     WRITES(area, 16)
    movnti [rbx], eax                       WRITES(area, 4)
END

.data
text: .ascii "abcdefghijkl"
other_text: .ascii "abcdeFghijkl"
