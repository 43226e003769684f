// A backtrace from a signal handler leads through the signal's frame to the program's own callers.
#include "../common.h"

#include <execinfo.h>

static void *caller;

static void on_signal(int signal, siginfo_t *info, void *context) {
    void *frames[8];
    CHECK(backtrace(frames, 8) > 3 && frames[2] == (void *)REGISTER(context, RIP) && frames[3] == caller);
    _exit(0);
}

static NOINLINE void crash(void) {
    caller = __builtin_return_address(0);
    __asm__ volatile("ud2" : : : "memory");
}

int main(void) {
    handle(SIGILL, on_signal, 0);
    crash();
    return 1;
}
