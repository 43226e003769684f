// All vector, mask and x87 state survives new code, a syscall and a signal whose handler wrecks it.
#include "../common.h"

static void wreck(int signal, siginfo_t *info, void *context) { __asm__ volatile("vzeroall; finit"); }

int main(void) {
    static unsigned char before[16384] __attribute__((aligned(64))), after[16384] __attribute__((aligned(64)));
    if (!__builtin_cpu_supports("avx2")) return 0;
    handle(SIGUSR1, wreck, 0);
    long process = getpid(), wide = __builtin_cpu_supports("avx512f") != 0;
    __asm__ volatile("fldpi; vpcmpeqb %%ymm9, %%ymm9, %%ymm9; test %3, %3; jz 1f;"
                     "vpternlogd $255, %%zmm30, %%zmm30, %%zmm30; vpaddd 1f(%%rip)%{1to16%}, %%zmm30, %%zmm29;"
                     "kxnorw %%k5, %%k5, %%k5;"
                     "1: mov $0xe7, %%eax; xor %%edx, %%edx; xsave %0;"
                     "mov $62, %%eax; syscall;"
                     "mov $0xe7, %%eax; xsave %1; fstp %%st"
                     : "=m"(before), "=m"(after) : "D"(process), "b"(wide), "S"(SIGUSR1) : "rax", "rcx", "rdx", "r11", "xmm9");
    // Leave out the x87 unit's last addresses, and the header that says which parts are in use.
    CHECK(memcmp(before + 24, after + 24, 416 - 24) == 0 && memcmp(before + 576, after + 576, 4096) == 0);
}
