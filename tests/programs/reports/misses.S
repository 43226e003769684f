// Misses in every cache, in each way that cachegrind and we must count alike. It has a stack of its own, so that all
// addresses are the same under both. Every loaded value is used, since valgrind drops other loads.
#define ARENA (1 << 20)

    .intel_syntax noprefix
    .globl _start
    .text
_start:
    lea rsp, [rip + stack_end]
    lea rbx, [rip + arena]
    mov r8d, 1
    mov r9d, ROUNDS
round:
    // A random place, of any alignment. So some accesses lie in two lines.
    imul r8d, r8d, 1664525
    add r8d, 1013904223
    mov eax, r8d
    shr eax, 12
    add r10, [rbx + rax]
    and eax, 0xffff
    add [rbx + rax], r10d
    xor eax, 0x1234
    movups [rbx + rax], xmm0
    push rax
    pop r11
    add r10, r11
    // A random one of the functions below.
    shr eax, 10
    imul eax, eax, 83
    lea rax, [functions + rax]
    call rax
    dec r9d
    jnz round

    // Sweeps in both directions that are longer than the caches, and then what they left there.
    lea rdi, [rbx + 8]
    mov ecx, 40000
    rep stosq
    call probe
    std
    lea rdi, [rbx + 200000]
    mov ecx, 20000
    rep stosq
    cld
    call probe

    mov [rbx], r10
    mov eax, 60
    xor edi, edi
    syscall

probe:
    mov ecx, 330000
1:  add r10, [rbx + rcx]
    sub ecx, 200
    jns 1b
    ret

    // 64 functions of 83 bytes, in which many instructions lie in two lines.
functions:
    .rept 64
    .rept 8
    movabs rdx, 0x1122334455667788
    .endr
    mov edx, edx
    ret
    .endr

    .bss
    .balign 4096
arena:
    .zero ARENA + 4096
stack_end:
