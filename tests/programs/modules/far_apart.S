// A library that is too long to be copied whole. Its functions lie far apart, and `across` has an instruction on two pages.
#ifndef VALUE
#define VALUE 1
#endif
#define FUNCTION(name) .globl name; .type name, @function; name: mov $VALUE, %eax; ret; .size name, . - name

    .text
FUNCTION(first)
    .fill 1 << 20, 1, 0xcc
FUNCTION(second)
    .fill 1 << 20, 1, 0xcc
    .balign 4096
    .skip 4094
FUNCTION(across)
    .fill 1 << 20, 1, 0xcc
FUNCTION(last)
    .section .note.GNU-stack, "", @progbits
