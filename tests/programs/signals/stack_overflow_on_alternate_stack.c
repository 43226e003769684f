// Endless recursion, caught on an alternate stack and left by siglongjmp, twice.
#include "../common.h"

static sigjmp_buf back;
static char alternate[65536];

static void on_overflow(int signal, siginfo_t *info, void *context) {
    char *here = __builtin_frame_address(0);
    CHECK(here > alternate && here < alternate + sizeof alternate);
    siglongjmp(back, 1);
}

int main(void) {
    char *stack = mmap(NULL, 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack + 4096, 4096, PROT_READ | PROT_WRITE);
    sigaltstack(&(stack_t){alternate, 0, sizeof alternate}, NULL);
    handle(SIGSEGV, on_overflow, SA_ONSTACK);
    for (volatile int round = 0; round < 2; round++) {
        if (!sigsetjmp(back, 1)) __asm__ volatile("mov %0, %%rsp; 1: nop; call 1b" : : "r"(stack + 8192));
    }
}
