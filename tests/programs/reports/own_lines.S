// Each access has a cache line of its own, so that a simulated core can neither merge nor forward any.
// There are 500 turns of seven loads and one store. It needs AVX2.
    .intel_syntax noprefix
    .globl _start
_start:
    lea rbx, [rip + data]
    vmovdqu ymm1, [rip + lanes]
    vpxor ymm3, ymm3, ymm3
    mov ecx, 500
1:  vpcmpeqd ymm2, ymm2, ymm2
    vpblendd ymm2, ymm2, ymm3, 0b11000000
    vpgatherdd ymm0, [rbx + ymm1], ymm2
    mov eax, [rbx + 0x180]
    mov [rbx + 0x1c0], eax
    add rbx, 0x200
    dec ecx
    jnz 1b

    // A simulator stops with its pipeline full, so the last instructions touch no memory.
    mov ecx, 20000
2:  dec ecx
    jnz 2b
    mov eax, 60
    xor edi, edi
    syscall

    .data
    .balign 64
lanes:
    .long 0, 0x40, 0x80, 0xc0, 0x100, 0x140, 0, 0

    .bss
    .balign 64
data:
    .zero 500 * 0x200
