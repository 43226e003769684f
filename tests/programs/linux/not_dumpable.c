// Hides its memory from tracers in the way named, and then has children do some work in each way to make one.
#include "../common.h"

#include <grp.h>
#include <spawn.h>

static volatile int sink;

NOINLINE void work(void) {
    for (int turn = 0; turn < 100; turn++) sink += turn;
}

static void *in_thread(void *unused) { return work(), unused; }

static pthread_t first;

static void *after_the_first(void *unused) {
    CHECK(pthread_join(first, NULL) == 0 && prctl(PR_SET_DUMPABLE, 0) == 0);
    unsigned char *code = anonymous(RWX);
    generate(code, 1);
    CHECK(run(code) == 1);
    _exit(0);
}

int main(int count, char **arguments) {
    if (count == 1) return work(), 0;
    if (!strcmp(arguments[1], "prctl")) {
        CHECK(prctl(PR_SET_DUMPABLE, 0) == 0);
    } else {
        CHECK(setgroups(0, NULL) == 0 && setgid(65534) == 0 && setuid(65534) == 0);
    }
    pid_t child = fork();
    if (!child) {
        CHECK(prctl(PR_GET_DUMPABLE) != 1);
        if (!(child = fork())) work(), _exit(0);
        pthread_join(start(in_thread, NULL), NULL);
        _exit(status_of(child));
    }
    CHECK(status_of(child) == 0);
    CHECK(posix_spawn(&child, arguments[0], NULL, NULL, (char *[]){arguments[0], NULL}, NULL) == 0);
    CHECK(status_of(child) == 0);
    work();
    // The thread through which the tracer has opened the memory ends first.
    if (!(child = fork())) first = pthread_self(), start(after_the_first, NULL), syscall(SYS_exit, 0);
    CHECK(status_of(child) == 0);
    puts("finished");
}
