// Spends most of its time asleep: before the function `measured`, in a call that it makes, and after it.
#include <unistd.h>

static volatile long sink;

__attribute__((noipa)) void measured(int naps) {
    for (long round = 0; round < 1000000; round++) sink += round;
    if (naps) usleep(100000);
    sink++;
}

int main(void) {
    usleep(100000);
    measured(1);
    measured(0);
    usleep(100000);
    return 0;
}
