// Blocks all signals, runs new code and fills any log, and finds its handlers and mask as they were.
#include "../common.h"

static void never(int signal, siginfo_t *info, void *context) { abort(); }
static NOINLINE long descend(long depth) { return depth ? descend(depth - 1) ^ depth : 0; }

int main(int count, char **arguments) {
    int signals[] = {SIGTRAP, SIGSEGV, SIGBUS, SIGILL, SIGSYS};
    sigset_t all, before = {0}, after = {0};
    for (int i = 0; i < 5; i++) handle(signals[i], never, 0);
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    sigprocmask(SIG_SETMASK, NULL, &before);
    raise(SIGTRAP);

    void *code = anonymous(RWX);
    generate(code, 1);
    CHECK(run(code) == 1);
    // The soft engine steps this one.
    __asm__ volatile("mov %%gs, %%eax" : : : "eax");
    for (int round = 0; round < (count > 1 ? 0 : 100); round++) descend(50000);

    sigprocmask(SIG_SETMASK, NULL, &after);
    CHECK(memcmp(&before, &after, 8) == 0);
    CHECK(sigpending(&after) == 0 && sigismember(&after, SIGTRAP));
    for (int i = 0; i < 5; i++) {
        struct sigaction action;
        CHECK(sigaction(signals[i], NULL, &action) == 0 && action.sa_sigaction == never);
    }
}
