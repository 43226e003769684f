// Calls `request` as often as the first argument says, and one call sleeps. Further arguments add a signal or a crash.
#include "../common.h"

#include <sys/stat.h>
#include <time.h>

static volatile long sum;

NOINLINE void helper(long number) { sum += number % 3 ? number : getppid() & 0; }

NOINLINE void slow_path(void) { usleep(400000); }

NOINLINE void request(long number, int is_slow) {
    for (long turn = 0; turn < number % 5; turn++) sum += turn;
    if (number % 64 == 0) helper(number);
    if (is_slow) slow_path();
    sum++;
}

static int compare(const void *one, const void *other) { return *(const char *)one - *(const char *)other; }

static long milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static long bytes_said(void) {
    struct stat file;
    CHECK(fstat(2, &file) == 0);
    return file.st_size;
}

// ptrec announces each snapshot on standard error, which is a file. perf says nothing, so it only gets a moment.
static void ask_for_snapshot(pid_t recorder, int is_announced) {
    long before = bytes_said();
    CHECK(kill(recorder, SIGUSR2) == 0);
    do usleep(is_announced ? 1000 : 300000);
    while (is_announced && bytes_said() == before);
}

int main(int count, char **arguments) {
    long calls = atol(arguments[1]), slow_calls = 0;
    const char *mode = count > 2 ? arguments[2] : "";
    void (*volatile call)(long, int) = request;
    for (long number = 0; number < calls; number++) {
        int is_timed = !strcmp(mode, "slow");
        long started = is_timed ? milliseconds() : 0;
        call(number, is_timed && number == calls / 2);
        // On a machine that stalls, other calls are slow too.
        if (is_timed && milliseconds() - started >= 340) slow_calls++;
        if (!strcmp(mode, "signal") && number % (calls / 3) == calls / 3 - 1)
            ask_for_snapshot(atoi(arguments[3]), count > 4);
    }
    if (slow_calls) printf("%ld\n", slow_calls);
    char letters[] = "snapshot";
    qsort(letters, 8, 1, compare);
    if (!strcmp(mode, "crash")) *(volatile int *)8 = 1;
    return 0;
}
