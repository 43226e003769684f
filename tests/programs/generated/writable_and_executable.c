// Code is rewritten in place: in an anonymous page, in .bss and on the stack.
#include "../common.h"

static unsigned char in_bss[4096] __attribute__((aligned(4096)));

int main(void) {
    unsigned char on_stack[16];
    CHECK(mprotect(in_bss, sizeof in_bss, RWX) == 0);
    CHECK(mprotect((void *)((long)on_stack & ~4095L), 8192, RWX) == 0 || errno == ENOMEM);
    unsigned char *places[] = {anonymous(RWX), in_bss, on_stack};
    for (int round = 0; round < 30; round++) {
        generate(places[round % 3], round / 3 % 4);
        CHECK(run(places[round % 3]) == round / 3 % 4);
    }
}
