// Queued real-time signals arrive in order with their values, and handlers interrupt each other.
#include "../common.h"

static void on_signal(int signal, siginfo_t *info, void *context) {
    int value = info->si_value.sival_int;
    putchar('0' + value);
    if (value == 1) sigqueue(getpid(), SIGRTMIN + 2, (union sigval){9});
    putchar('.');
}

int main(void) {
    sigset_t all, before;
    for (int i = 0; i < 3; i++) handle(SIGRTMIN + i, on_signal, 0);
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    for (int value = 0; value < 4; value++) sigqueue(getpid(), SIGRTMIN + value % 2, (union sigval){value});
    sigprocmask(SIG_SETMASK, &before, NULL);
}
