// AVX-512's masks. Most instructions leave inactive elements alone. Those whose exception class ends in NF read them all.
#include "known.h"
#define MASK(register, bits) movabs rax, bits; kmovq register, rax
BEGIN
    mov ebx, offset area
    xor esi, esi
    MASK(k1, 0x8000000000018d0b)
    MASK(k2, 0)
    MASK(k7, 0x10006)

// A short displacement counts in operands.
    vmovdqu64 zmm17, [rbx + 64]             READS(area + 64, 64)
    vpaddd zmm0, zmm0, [rbx + 4]{1to16}     READS(area + 4, 4)
    kmovw k3, [rbx]                         READS(area, 2)
    kmovq [rbx], k2                         WRITES(area, 8)

    vmovdqu8 zmm0{k1}{z}, [rbx]             READS_UP(area, 2, 1) READS(area + 3, 1) READS(area + 8, 1) READS_UP(area + 10, 2, 1) \
        READS_UP(area + 15, 2, 1) READS(area + 63, 1)
    vmovdqu16 [rbx]{k7}, zmm0               WRITES_UP(area + 2, 2, 2) WRITES(area + 32, 2)
    vmovdqu16 [rbx]{k7}, ymm0               WRITES_UP(area + 2, 2, 2)
    vmovdqa32 [rbx + 64]{k1}, ymm31         WRITES_UP(area + 64, 2, 4) WRITES(area + 76, 4)
    vmovupd xmm0{k7}, [rip + area]          READS(area + 8, 8)
    vmovdqu8 zmm0{k2}, [rsi]
    vmovdqu8 [rsi]{k2}, zmm0
    kxnorq k3, k3, k3
    vmovdqu8 [rbx]{k3}, zmm0                WRITES_UP(area, 64, 1)

// Arithmetic and comparisons, also where the result replaces the mask.
    vpaddq zmm0{k7}, zmm1, [rbx]            READS_UP(area + 8, 2, 8)
    vpminub ymm0{k7}{z}, ymm1, [rbx]        READS_UP(area + 1, 2, 1) READS(area + 16, 1)
    vfmadd231ps zmm0{k7}, zmm1, [rbx]       READS_UP(area + 4, 2, 4)
    kmovq k3, k7
    vpcmpneqb k3{k3}, ymm1, [rbx]           READS_UP(area + 1, 2, 1) READS(area + 16, 1)
    vptestmd k4{k7}, zmm1, [rbx]            READS_UP(area + 4, 2, 4)

// Elements that are narrower or wider in memory than in the register.
    vpmovzxbd zmm0{k7}, [rbx]               READS_UP(area + 1, 2, 1)
    vpmovqw [rbx]{k7}, zmm0                 WRITES_UP(area + 2, 2, 2)
    vcvtps2pd zmm0{k7}, [rbx]               READS_UP(area + 4, 2, 4)
    vcvtpd2ps ymm0{k7}, zmmword ptr [rbx]   READS_UP(area + 8, 2, 8)
    vcvtps2ph [rbx]{k7}, zmm0, 0            WRITES_UP(area + 2, 2, 2)
    vextracti32x4 [rbx]{k7}, zmm0, 1        WRITES_UP(area + 4, 2, 4)

// A scalar has only the mask's first bit.
    vmovss xmm0{k1}, [rbx]                  READS(area, 4)
    vmovsd [rbx]{k7}, xmm0
    vaddsd xmm0{k7}, xmm0, [rsi]

// A broadcast reads its one element, whichever of those that it goes to are active.
    vpbroadcastd zmm0{k7}, [rbx]            READS(area, 4)
    vpaddq zmm0{k7}, zmm0, [rbx]{1to8}      READS(area, 8)
    MASK(k3, 0x100)
    vpbroadcastw zmm0{k3}, [rbx]            READS(area, 2)

// These read everything, whatever the mask.
    vpermd zmm0{k7}, zmm1, [rbx]            READS(area, 64)
    vpshufb ymm0{k2}, ymm1, [rbx]           READS(area, 32)
    vpunpcklqdq zmm0{k7}, zmm1, [rbx]       READS(area, 64)
    vpslld zmm0{k7}, zmm1, [rbx]            READS(area, 16)
    vinserti32x4 zmm0{k7}, zmm1, [rbx], 2   READS(area, 16)
    valignd zmm0{k2}, zmm1, [rbx]{1to16}, 1 READS(area, 4)

// As many elements as are active, side by side.
    vpcompressd [rbx + 4]{k1}, zmm0         WRITES_UP(area + 4, 7, 4)
    vcompresspd [rbx]{k1}, ymm0             WRITES_UP(area, 3, 8)
    vpexpandq zmm0{k7}, [rbx + 8]           READS_UP(area + 8, 2, 8)
    vexpandps zmm0{k2}, [rsi]

// Gathers and scatters, with indexes in each quarter of the registers' state.
    mov r11d, offset area + 0x1000
    vmovdqu32 zmm20, [indexes]              READS(indexes, 64)
    kmovq k3, k1
    vpgatherdd zmm0{k3}, [r11 + 4 * zmm20]  READS(area + 0x1000, 4) READS(area + 0xffc, 4) READS(area + 0xff4, 4) \
        READS(area + 0x1020, 4) READS(area + 0x1028, 4) READS(area + 0xfd4, 4) READS(area + 0xfc4, 4)
    vpgatherdd zmm0{k3}, [r11 + 4 * zmm20]  // The mask is now empty.
    vmovdqa32 zmm3, zmm20
    MASK(k3, 0x8021)
    vscatterdps [r11 + zmm3 + 8]{k3}, zmm0  WRITES(area + 0x1008, 4) WRITES(area + 0x1003, 4) WRITES(area + 0xff9, 4)
    kmovq k3, k7
    vpscatterdq [r11 + 8 * ymm3]{k3}, zmm0  WRITES(area + 0xff8, 8) WRITES(area + 0x1010, 8)
    vpmovsxdq zmm31, ymm3
    MASK(k5, 0x181)
    vpgatherqd ymm0{k5}, [r11 + 2 * zmm31]  READS(area + 0x1000, 4) READS(area + 0xff2, 4)
    kmovq k5, k7
    vpscatterqq [r11 + xmm31]{k5}, xmm0     WRITES(area + 0xfff, 8)

// What every CPU with AVX-512 has too.
    clflushopt [rbx + 1]                    FLUSHES(area + 1)
    clwb [rbx + 2]                          FLUSHES(area + 2)
    mov r10d, offset area + 0x3000
    wrgsbase r10
    mov eax, gs:[4]                         READS(area + 0x3004, 4)
    add r10, 64
    wrfsbase r10
    mov eax, fs:[4]                         READS(area + 0x3044, 4)
    add r10, 64
    wrfsbase r10
    mov eax, fs:[4]                         READS(area + 0x3084, 4)
    mov ebx, offset area + 0x4000
    mov eax, 0xe7
    xor edx, edx
    xsavec64 [rbx]                          MAY_WRITE(area + 0x4000, 2432)
    xrstor64 [rbx]                          MAY_READ(area + 0x4000, 2432)
    vzeroupper
END

.data
indexes: .long 0, -1, 2, -3, 4, -5, 6, -7, 8, -9, 10, -11, 12, -13, 14, -15
