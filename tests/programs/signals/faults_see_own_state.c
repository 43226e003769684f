// Each kind of fault shows the program's own address and registers, and the handler changes them.
#include "../common.h"

static char *expected, *resume;
static int last;

static void on_fault(int signal, siginfo_t *info, void *context) {
    CHECK(REGISTER(context, RIP) == (long)expected);
    CHECK(REGISTER(context, RCX) == 11 && REGISTER(context, R10) == 12 && REGISTER(context, R11) == 13);
    CHECK(REGISTER(context, EFL) & 1);
    if (signal == SIGILL || signal == SIGFPE) CHECK(info->si_addr == expected);
    REGISTER(context, RIP) = (long)resume;
    REGISTER(context, RCX) = REGISTER(context, R10) = REGISTER(context, R11) = 5;
    last = signal;
}

#define FAULT(signal, where, instruction) ({ \
    long sum; \
    __asm__ volatile("lea " where ", %%rax; mov %%rax, %1; lea 2f(%%rip), %%rax; mov %%rax, %2;" \
                     "mov $11, %%ecx; mov $12, %%r10d; mov $13, %%r11d; xor %%eax, %%eax; stc;" \
                     "1:" instruction "; 2: lea (%%rcx, %%r10), %%rax; add %%r11, %%rax" \
                     : "=&a"(sum), "=m"(expected), "=m"(resume) : : "rcx", "rdx", "r10", "r11", "memory"); \
    CHECK(sum == 15 && last == signal); \
    last = 0; })

int main(void) {
    int signals[] = {SIGSEGV, SIGILL, SIGFPE, SIGTRAP};
    for (int i = 0; i < 4; i++) handle(signals[i], on_fault, 0);
    FAULT(SIGSEGV, "1f(%%rip)", "mov (%%r11), %%r10");
    FAULT(SIGSEGV, "1f(%%rip)", "call *(%%r10)");
    FAULT(SIGSEGV, "1f(%%rip)", "jmp *8(%%r11)");
    FAULT(SIGSEGV, "1f(%%rip)", "hlt");
    FAULT(SIGSEGV, "13", "jmp *%%r11");
    FAULT(SIGILL, "1f(%%rip)", "ud2");
    FAULT(SIGILL, "1f(%%rip)", ".byte 0x06");
    FAULT(SIGFPE, "1f(%%rip)", "div %%eax");
    FAULT(SIGTRAP, "2f(%%rip)", "int3");
}
