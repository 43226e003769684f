// The masked moves, gathers and broadcasts of AVX2, and `xsave`.
#include "known.h"
BEGIN
    mov ebx, offset area + 0x1000
    vmovdqu ymm0, [rbx + 1]                 READS(area + 0x1001, 32)
    vextracti128 [rbx], ymm0, 1             WRITES(area + 0x1000, 16)
    vpmovzxbq ymm0, [rbx]                   READS(area + 0x1000, 4)
    vpbroadcastb ymm0, [rbx]                READS(area + 0x1000, 1)
    vbroadcastsd ymm0, [rbx]                READS(area + 0x1000, 8)
    vbroadcasti128 ymm0, [rbx]              READS(area + 0x1000, 16)

// A mask is in the signs of its elements.
    vmovdqu ymm9, [mask]                    READS(mask, 32)
    vmaskmovps ymm0, ymm9, [rbx]            READS_UP(area + 0x1000, 2, 4) READS(area + 0x100c, 4) READS_UP(area + 0x1018, 2, 4)
    vpmaskmovd [rbx], xmm9, xmm0            WRITES_UP(area + 0x1000, 2, 4) WRITES(area + 0x100c, 4)
    vmaskmovpd [rip + area], ymm9, ymm0     WRITES_UP(area, 2, 8) WRITES(area + 24, 8)
    vpmaskmovq ymm9, ymm9, [rbx]            READS_UP(area + 0x1000, 2, 8) READS(area + 0x1018, 8)
    vmovdqu ymm9, [mask]                    READS(mask, 32)
    mov edi, offset area
    vmaskmovdqu xmm0, xmm9                  WRITES_UP(area, 4, 1) WRITES_UP(area + 7, 4, 1) WRITES(area + 15, 1)
    vpxor xmm2, xmm2, xmm2
    vmaskmovps ymm0, ymm2, [0]

// Indexes have a sign. A gather has as many elements as the narrower of its vectors.
    vmovdqu ymm1, [indexes]                 READS(indexes, 32)
    vmovdqa ymm2, ymm9
    vpgatherdd ymm0, [rbx + 4 * ymm1], ymm2 READS(area + 0x1014, 4) READS(area + 0xff4, 4) READS(area + 0x1014, 4) \
        READS(area + 0x1004, 4) READS(area + 0x1008, 4)
    vpgatherdd ymm0, [rbx + 4 * ymm1], ymm2 // The mask is now empty.
    vmovdqa ymm2, ymm9
    mov r11, rbx
    vgatherdpd ymm0, [r11 + 8 * xmm1 + 1], ymm2 READS(area + 0x1029, 8) READS(area + 0xfe9, 8) READS(area + 0x1029, 8)
    vmovdqa ymm2, ymm9
    vpgatherdq xmm0, [area + 0x1000 + xmm1], xmm2 READS(area + 0x1005, 8) READS(area + 0xffd, 8)
    vmovdqu ymm15, [pointers]               READS(pointers, 32)
    vmovdqa ymm2, ymm9
    vpgatherqd xmm0, [1 * ymm15], xmm2      READS(area + 40, 4) READS(area + 30, 4) READS(area + 10, 4)
    vmovdqa ymm2, ymm9
    vpgatherqd xmm0, [1 * xmm15 + 2], xmm2  READS(area + 42, 4) READS(area + 32, 4)
    movabs rcx, 0x5500000000
    vmovdqa ymm2, ymm9
    vpgatherqq xmm0, [ecx + xmm15], xmm2    READS(area + 40, 8) READS(area + 30, 8)
    SYSCALL(158, 0x1001, 100, 0)            // arch_prctl: GS
    vmovdqa ymm2, ymm9
    vgatherqpd xmm0, gs:[1 * xmm15], xmm2   READS(area + 140, 8) READS(area + 130, 8)

// The x87, SSE and AVX state, with its header. `xsave` keeps the header's other bits, so it reads them first.
    mov ebx, offset area + 0x4000
    mov eax, 7
    xor edx, edx
    xsave64 [rbx]                           MAY_READ(area + 0x4000 + 512, 8) MAY_WRITE(area + 0x4000, 832)
    xrstor64 [rbx]                          MAY_READ(area + 0x4000, 832)
    vzeroupper
END

.data
mask: .long -1, 0x80000000, 0x7fffffff, 0x80000001, 0, 1, 0x80000000, 0x80000000
// Inactive elements would fault.
indexes: .long 5, -3, 0x7fffffff, 5, 0x40000000, 0x40000000, 1, 2
pointers: .quad area + 40, area + 30, 0, area + 10
