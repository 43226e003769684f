// Takes turns between a conditional branch and an indirect jump, and makes calls. Then it becomes the program that
// its arguments name.
    .intel_syntax noprefix
    .globl _start, turn
_start:
    mov r12d, 1000
round:
    lea rbx, [rip + turn]
    mov r13d, 30
turn:
    dec r13d
    jz calls
    jmp rbx
calls:
    mov ecx, 10
    call recurse
    test r12d, 15
    jnz next
    mov eax, 110                    // getppid()
    syscall
next:
    dec r12d
    jnz round

    mov eax, 59                     // execve(argv[1], argv + 1, NULL)
    mov rdi, [rsp + 16]
    lea rsi, [rsp + 16]
    xor edx, edx
    syscall
    ud2

recurse:
    dec ecx
    jz deepest
    call recurse
deepest:
    ret

    .section .note.GNU-stack, "", @progbits
