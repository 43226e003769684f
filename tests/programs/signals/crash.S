// Three instructions retire, and the fourth faults.
#include "../flow/check.h"
_start:
    mov r11d, 0x1230
    call 1f
1:  nop
    mov [r11 + 4], eax
