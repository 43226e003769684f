// Runs long enough to be retranslated, waits until that has happened, and then goes ways that the first part never did.
// It keeps its state in the registers that a translator would borrow, and exits with a checksum.
#include "check.h"
_start:
    mov r11d, 1
    mov ebx, 15
    mov ebp, 3000
    call rounds
    // The supervisor looks at the log after each round of requests, and each munmap waits for one. So when the second
    // has returned, it has seen the chunk that has just been filled.
    push r11
    .rept 2
    xor edi, edi
    xor esi, esi
    mov eax, 11                 // munmap, of nothing
    syscall
    .endr
    pop r11
    mov ebx, 1
    mov ebp, 600
    call rounds
    mov edi, r10d
    and edi, 63
    mov eax, 60
    syscall

// EBX masks the random bits, so it says how rare the other ways are.
rounds:
    imul r11d, r11d, 1103515245
    add r11d, 12345
    mov ecx, r11d
    shr ecx, 20
    and ecx, ebx
    lea rax, [rip + usual]
    jrcxz 1f
    jmp 2f
1:  lea rax, [rip + rare]
2:  call rax
    mov ecx, 3
3:  call 4f
    loop 3b
    dec ebp
    jnz rounds
4:  ret
usual:
    add r10, rcx
    call 4b
    lea rdx, [rip + 4b]
    jmp rdx
rare:
    xor r10, r11
    call 5f
    ud2
5:  add qword ptr [rsp], 2
    call 4b
    add rsp, 8
    ret
