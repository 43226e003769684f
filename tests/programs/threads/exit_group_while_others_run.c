// The leader has left already, and threads are computing, sleeping and starting others.
#include "../common.h"

static void *nothing(void *unused) { return unused; }

static void *work(void *kind) {
    for (volatile long n = 0;; n++) {
        LET_OTHERS_STEP();
        if (kind == (void *)1) pause();
        if (kind == (void *)2) getppid();
        if (kind == (void *)3) pthread_join(start(nothing, NULL), NULL);
        if (kind == (void *)4) usleep(50000), _exit(0);
    }
    return NULL;
}

int main(void) {
    for (long kind = 0; kind < 5; kind++) start(work, (void *)kind);
    syscall(SYS_exit, 0);
}
