// A program that is too long to be copied whole. It runs three pages, and one instruction lies on the last two.
    .globl _start
_start:
    jmp across
    .fill 1 << 17, 1, 0xcc
    .balign 4096
    .skip 4092
across:
    xor %edi, %edi
    mov $60, %eax
    syscall
