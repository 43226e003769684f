// A store changes the instruction just after it, with no branch between.
#include "../common.h"

int main(void) {
    // mov [rip + 1], edi; mov eax, 0; ret
    unsigned char code[] = {0x89, 0x3d, 1, 0, 0, 0, 0xb8, 0, 0, 0, 0, 0xc3};
    int (*echo)(int) = memcpy(anonymous(RWX), code, sizeof code);
    for (int value = 0; value < 20; value++) CHECK(echo(value) == value);
}
