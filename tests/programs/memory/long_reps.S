// Nearly all of its time goes into `rep`, so that is where a timer's signals arrive.
#include "known.h"
#define MEGABYTE 0x100000
BEGIN
    mov esi, offset large
    mov edi, offset large + 1
    mov ecx, MEGABYTE / 2
    rep movsb                               READS_UP(large, MEGABYTE / 2, 1) WRITES_UP(large + 1, MEGABYTE / 2, 1)
    mov edi, offset large + MEGABYTE - 4
    mov ecx, MEGABYTE / 4
    xor eax, eax
    std
    rep stosd                               WRITES_DOWN(large, MEGABYTE / 4, 4)
    cld
    mov byte ptr [large + 300000], 1        WRITES(large + 300000, 1)
    mov edi, offset large
    or rcx, -1
    repe scasb                              READS_UP(large, 300001, 1)
END

.bss
large: .skip MEGABYTE
