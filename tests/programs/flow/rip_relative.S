// Total: 49
#include "check.h"
_start:
#include "rip_relative.h"
    expect rax, 0
    finish
.data
.balign 16
7:  .quad 0, 0
8:  .quad 0
9:  .quad 0
