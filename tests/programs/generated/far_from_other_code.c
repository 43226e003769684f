// RIP-relative operands in code that is terabytes away from any module.
#include "../common.h"

extern char begin[], end[];

int main(void) {
    char *far = mmap((void *)0x300000000000, 4096, RWX, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
    memcpy(far, begin, end - begin);
    CHECK(((long (*)(void))far)() == 0);
}
