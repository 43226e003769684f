// Code is never writable and executable at once. One piece is in a page of the program's own text.
#include "../common.h"

__asm__(".balign 4096; own_text: ret; .balign 4096");
extern unsigned char own_text[];

int main(void) {
    unsigned char *places[] = {anonymous(PROT_NONE), own_text};
    for (int round = 0; round < 12; round++) {
        unsigned char *code = places[round % 2];
        CHECK(mprotect(code, 4096, PROT_READ | PROT_WRITE) == 0);
        generate(code, round);
        CHECK(mprotect(code, 4096, PROT_READ | PROT_EXEC) == 0);
        CHECK(run(code) == round);
    }
}
