// The children must not disturb the parent's running thread.
#include "../common.h"

static volatile int done;

static void *count(void *unused) {
    for (volatile unsigned long up = 0, down = 0; !done; up++, down--) CHECK(up + down == 0), LET_OTHERS_STEP();
    return unused;
}

int main(void) {
    pthread_t counter = start(count, NULL);
    for (int i = 0; i < 10; i++) {
        pid_t child = fork();
        if (!child) _exit(i);
        CHECK(status_of(child) == i);
    }
    done = 1;
    pthread_join(counter, NULL);
}
