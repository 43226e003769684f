// The recorder's own traps must not reset an ignored SIGTRAP.
#include "../common.h"

int main(void) {
    signal(SIGTRAP, SIG_IGN);
    __asm__ volatile("mov %%gs, %%eax" : : : "eax");
    raise(SIGTRAP);
    CHECK(signal(SIGTRAP, SIG_DFL) == SIG_IGN);
}
