// Accesses at known addresses, for the exports. It is linked with its data at 0x500000.
// With GATHER it needs AVX2, and with MASKS AVX-512BW.
    .intel_syntax noprefix
    .globl _start
_start:
    lea rbx, [rip + data]
    lea rsp, [rbx + 0x1000]
#if defined GATHER
    vmovdqu ymm1, [rip + lanes]
    vpcmpeqd ymm2, ymm2, ymm2
    vpxor ymm3, ymm3, ymm3
    vpblendd ymm2, ymm2, ymm3, 0b00100010
    vpgatherdd ymm0, [rbx + ymm1], ymm2
#elif defined MASKS
    .irp mask, 0b111100, 0, 0b1000011
    mov eax, \mask
    kmovq k1, rax
    vmovdqu8 [rbx + 0x100]{k1}, zmm0
    .endr
#else
    mov eax, [rbx + 4]
    add [rbx + 0x10], ax
    push qword ptr [rbx + 0x20]
    call leaf
    .irp hint, prefetcht0, prefetcht1, prefetcht2, prefetchnta, prefetchw
    \hint [rbx + 0x41]
    .endr
    clflush [rbx + 0x80]
    fxsave [rbx + 0x400]

    lea rsi, [rbx + 0x100]
    lea rdi, [rbx + 0x200]
    mov ecx, 3
    rep movsd
    // The count is now 0.
    rep stosb
    std
    mov ecx, 2
    rep stosw
    cld
#endif
    mov eax, 60
    xor edi, edi
    syscall

leaf:
    ret

    .data
lanes:
    .long 0x700, 0x600, 0x500, 0x400, 0x300, 0x200, 0x100, 0

    .bss
data:
    .zero 0x1000
