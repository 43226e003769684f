// Total: 10
#include "check.h"
_start:
    xor ecx, ecx
    jz 1f                       // taken
1:  jnz 2f                      // not taken
2:  jrcxz 3f                    // taken
3:  inc ecx
    loop 4f                     // not taken
4:  jmp 5f
5:  finish
