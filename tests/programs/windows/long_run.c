// Calls `request` as often as the first argument says, and one call sleeps. Further arguments add a signal or a crash.
#include "../common.h"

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

int main(int count, char **arguments) {
    long calls = atol(arguments[1]);
    const char *mode = count > 2 ? arguments[2] : "";
    void (*volatile call)(long, int) = request;
    for (long number = 0; number < calls; number++) {
        call(number, !strcmp(mode, "slow") && number == calls / 2);
        if (!strcmp(mode, "signal") && number % (calls / 3) == calls / 3 - 1) {
            CHECK(kill(atoi(arguments[3]), SIGUSR2) == 0);
            usleep(300000);
        }
    }
    char letters[] = "snapshot";
    qsort(letters, 8, 1, compare);
    if (!strcmp(mode, "crash")) *(volatile int *)8 = 1;
    return 0;
}
