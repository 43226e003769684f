// Names threads in each way that there is. Each function runs while its thread has the name that it is called by.
#include "../common.h"

static volatile int sink, stage;
static int wake[2];
static char bulk[4 << 20];

#define FUNCTION(name) \
    NOINLINE void name(void) { sink += __LINE__; }
FUNCTION(by_prctl)
FUNCTION(by_file)
FUNCTION(unnamed)
FUNCTION(while_running)
FUNCTION(while_asleep)

static void *other(void *unused) {
    unnamed();
    for (stage = 1; stage != 2;) __builtin_ia32_pause();
    while_running();
    stage = 3;
    CHECK(read(wake[0], &(char){0}, 1) == 1);
    while_asleep();
    stage = 4;
    // Being renamed must not cut a syscall short.
    CHECK(write(wake[1], bulk, sizeof bulk) == sizeof bulk);
    return unused;
}

int main(void) {
    CHECK(pipe(wake) == 0 && prctl(PR_SET_NAME, "by_prctl") == 0);
    by_prctl();
    // As a shell's redirection does it.
    int file = open("/proc/self/comm", O_WRONLY), copy = dup(file);
    CHECK(close(file) == 0 && write(copy, "by_file", 7) == 7 && close(copy) == 0);
    by_file();

    CHECK(prctl(PR_SET_NAME, "unnamed") == 0);
    pthread_t thread = start(other, NULL);
    while (stage != 1) usleep(1000);
    CHECK(pthread_setname_np(thread, "while_running") == 0);
    for (stage = 2; stage != 3;) usleep(1000);
    // If it is not asleep yet, it is renamed as it runs, and the result is the same.
    usleep(50000);
    CHECK(pthread_setname_np(thread, "while_asleep") == 0 && write(wake[1], "", 1) == 1);
    while (stage != 4) usleep(1000);
    for (long left = sizeof bulk; left > 0;) {
        left -= read(wake[0], bulk, 1 << 20);
        if (left > sizeof bulk - (1 << 20)) CHECK(pthread_setname_np(thread, left / 65536 % 2 ? "odd" : "even") == 0);
    }
    pthread_join(thread, NULL);
}
