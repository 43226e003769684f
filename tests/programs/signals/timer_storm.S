// A loop runs under a timer that fires every 200 µs. It has calls, returns, indirect jumps, syscalls, live flags and
// live values in every register that a translator would borrow. The handler checks that it sees only the program's
// own addresses, and wrecks those registers.
// Outside the handler and the restorer: 20 instructions, and 17 for each of ROUNDS, and 7 more for every 256th.
#include "../flow/check.h"
_start:
    mov eax, 13                 // 6: rt_sigaction
    mov edi, 14
    lea rsi, [rip + action]
    xor edx, edx
    mov r10d, 8
    syscall
    mov eax, 38                 // 4: setitimer
    xor edi, edi
    lea rsi, [rip + timer]
    syscall
    mov ebx, ROUNDS             // 3
    xor r10d, r10d
    xor r11d, r11d
round:
    stc
    call add_carry
    lea rax, [rip + add_carry]
    stc
    call rax
    mov ecx, 3
    lea rdx, [rip + 1f]
    jmp rdx
1:  add r11, rcx
    test bl, bl
    jnz 2f
    mov rbp, r11
    mov eax, 110                // getppid
    syscall
3:  lea rax, [rip + 3b]
    expect rax, rcx
    mov r11, rbp
2:  dec ebx
    jnz round
    expect r10, (2 * ROUNDS)
    expect r11, (3 * ROUNDS)
    finish
add_carry:
    adc r10, 0
    ret

.globl handler
handler:
    lea rax, [rip + handler]
    cmp [rdx + 168], rax
    jae failed
    lea rax, [rip + _start]
    cmp [rdx + 168], rax
    jb failed
    .irp register, rax, rcx, rdx, rbx, r10, r11
    or \register, -1
    .endr
    ret
restorer:
    mov eax, 15
    syscall
.data
action: .quad handler, 0x04000004, restorer, 0
timer: .quad 0, 200, 0, 200
