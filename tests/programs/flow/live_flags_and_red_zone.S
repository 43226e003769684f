// Total: 1604
#include "check.h"
_start:
    mov ebx, 4                  // 1 + 4 * 400
again:
    .irp flags, 0x8d7, 0x402    // 2 * 199: all set but the direction flag, and the opposite
    push \flags                 // 2
    popfq
    .set slot, 3
    .rept 16                    // 16: the calls below use only the top of the red zone
    mov [rsp - 8 * (slot % 14 + 2)], rbx
    .set slot, slot + 1
    .endr
    .rept 12                    // 12 * 11
    jc 1f
1:  jmp 2f
2:  call leaf
    lea rax, [rip + leaf]
    call rax
    lea r11, [rip + 3f]
    jmp r11
3:  mov eax, 39
    syscall
    .endr
    pushfq                      // 4
    pop rax
    xor rax, r11
    jnz failed
    and r11d, 0xcd7             // 3
    expect r11d, \flags
    .set slot, 2
    .rept 14                    // 14 * 3
    mov rax, [rsp - 8 * slot]
    expect rax, rbx
    .set slot, slot + 1
    .endr
    .endr
    dec ebx
    jnz again
    finish
leaf:
    ret
