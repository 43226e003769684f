// A loop of direct jumps, which writes no packets, until SIGALRM kills it. RBX counts its turns.
#include "../flow/check.h"
_start:
    mov eax, 38                 // setitimer
    xor edi, edi
    lea rsi, [rip + timer]
    syscall
    xor ebx, ebx
1:  inc rbx
    jmp 2f
2:  jmp 1b
.data
timer: .quad 0, 0, 0, 50000
