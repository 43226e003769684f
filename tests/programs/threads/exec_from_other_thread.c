// A thread that is not the leader execs, while the leader spins and a third sleeps.
#include "../common.h"

static void *sleep_forever(void *unused) {
    for (;;) pause();
    return unused;
}

static void *become(void *program) {
    usleep(10000);
    execl(program, program, "again", NULL);
    abort();
}

int main(int count, char **arguments) {
    if (count > 1) return puts("the new program") < 0;
    start(sleep_forever, NULL);
    start(become, arguments[0]);
    for (;;) {}
}
