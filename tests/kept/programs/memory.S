// An operand of every extent and kind, a loop whose addresses are partly regular, and a child. It needs AVX-512.
    .intel_syntax noprefix
    .globl _start
    .type _start, @function
_start:
    lea rsp, [rip + stack_end]
    mov eax, 158                // arch_prctl(ARCH_SET_FS)
    mov edi, 0x1002
    lea rsi, [rip + table]
    syscall
    mov rax, fs:[8]
    lea rbx, [rip + table]
    mov ebp, 12
    mov edx, 1
1:  call scatter
    add [rbx + 8 * rbp], rdx
    dec ebp
    jnz 1b

    mov rsi, rbx
    lea rdi, [rbx + 256]
    mov ecx, 5
    rep movsq
    std
    mov ecx, 3
    rep stosw
    cld
    prefetcht0 [rbx + 64]
    clflush [rbx + 128]
    mov eax, 0b1101
    kmovw k1, eax
    vmovdqu32 zmm0{k1}{z}, [rbx]
    vpcompressd [rbx + 64]{k1}, zmm0
    vmovdqu xmm1, [rip + indexes]
    vpgatherdd xmm0{k1}, [rbx + 4 * xmm1]
    mov eax, 3
    xor edx, edx
    xsave [rbx + 4096]
    fxsave [rbx + 512]

    mov eax, 57                 // fork
    syscall
    push rax
    test eax, eax
    jz 2f
    mov eax, 61                 // wait4
    mov rdi, -1
    xor esi, esi
    xor edx, edx
    xor r10d, r10d
    syscall
2:  mov eax, 60                 // exit
    xor edi, edi
    syscall
    .size _start, . - _start

    .type scatter, @function
scatter:
    imul edx, edx, 77
    mov eax, edx
    shr eax, 3
    and eax, 0x1ff
    mov ecx, [rbx + 4 * rax]
    ret
    .size scatter, . - scatter

indexes: .long 9, 2, 30, 4

    .bss
    .balign 64
    .type table, @object
table: .skip 20480
    .size table, . - table
    .skip 64
stack_end:
