// 44 instructions that use every kind of RIP-relative operand, and run at any address. They leave 0 in EAX.
    mov dword ptr [rip + 7f], 0x1234                // an immediate after the displacement
    add byte ptr [rip + 7f + 1], 1
    lock xadd [rip + 8f], rdx
    mov rsi, [rip + 7f]                             // the registers that a translator would borrow
    mov r11, [rip + 7f]
    imul rdi, [rip + 7f], 3
    lea r10, [rip + 7f]
    lea ebx, [rip + 7f]
    mov ah, [rip + 7f + 1]
    movzx eax, ah
    movdqa xmm0, [rip + 7f]
    pshufd xmm1, [rip + 7f], 0
    push qword ptr [rip + 7f]
    pop qword ptr [rip + 8f]
    fild dword ptr [rip + 8f]
    fistp dword ptr [rip + 8f + 4]
    shld [rip + 8f], rsi, 0
    lea rcx, [rip + 1f]
    mov [rip + 9f], rcx
    call [rip + 9f]
    lea rcx, [rip + 2f]
    mov [rip + 9f], rcx
    jmp [rip + 9f]
1:  ret
2:  xor eax, 0x13
    xor rsi, 0x1334
    or rax, rsi
    xor r11, [r10]
    or rax, r11
    xor rdi, 3 * 0x1334
    or rax, rdi
    xor ebx, r10d
    or rax, rbx
    pmovmskb edx, xmm0
    or rax, rdx
    movq rdx, xmm1
    xor rdx, [rip + 8f]
    or rax, rdx
    mov rdx, [rip + 8f]
    shr rdx, 32
    xor edx, 0x1334
    or rax, rdx
    nop dword ptr [rip + 7f]
    prefetcht0 [rip + 7f]
