// Writes an int3 over its own code, where a uprobe could be, and handles the trap.
#include "../common.h"

static volatile int traps;
void patched(void);
__asm__("patched: nop; ret");

static void on_trap(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_code == SI_KERNEL && REGISTER(context, RIP) == (long)patched + 1);
    traps++;
}

int main(void) {
    void *page = (void *)((long)patched & -4096);
    handle(SIGTRAP, on_trap, 0);
    CHECK(mprotect(page, 4096, RWX) == 0);
    *(volatile char *)patched = 0xcc;
    CHECK(mprotect(page, 4096, PROT_READ | PROT_EXEC) == 0);
    patched(), patched();
    CHECK(traps == 2);
}
