// Code that runs once. Each fragment ends in a syscall that lets the supervisor run, even if the two share a CPU.
// Total: 403
#include "check.h"
_start:
    .rept 200
    mov eax, 24                 // sched_yield
    syscall
    .endr
    finish
