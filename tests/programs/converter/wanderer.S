// Takes the same unpredictable path in every run. Halfway it prints "half" and reads a byte, and at the end "done".
    .intel_syntax noprefix
    .globl _start
_start:
    mov ebx, 1
    lea r12, [rip + words]
    call wander
    xor eax, eax                // read(0, stack, 1)
    xor edi, edi
    lea rsi, [rsp - 8]
    mov edx, 1
    syscall
    call wander
    mov eax, 60
    xor edi, edi
    syscall

wander:
    mov ebp, 40000
1:  imul ebx, ebx, 1103515245
    add ebx, 12345
    js 2f
    nop
2:  test ebx, 1 << 20
    jnz 3f
    mov eax, 3                  // close(a number that does not compress, and is not open)
    mov edi, ebx
    bts edi, 30
    syscall
3:  dec ebp
    jnz 1b
    mov eax, 1                  // write(1, the next word, 5)
    mov edi, 1
    mov rsi, r12
    mov edx, 5
    syscall
    add r12, 5
    ret

words:
    .ascii "half\ndone\n"
