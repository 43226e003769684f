// Stores into `table` at indexes of which each gives the next, so any part of any thread's trace can be checked alone.
// The arguments are a mode and a number of stores.
#include "../common.h"

#define NEXT(index) (((index) * 1664525 + 1013904223) % sizeof table)

volatile unsigned char table[1 << 20];
// A translator cannot work out a value that comes from memory, so it must log each.
static __thread volatile unsigned position;
static long stores;

NOINLINE void store(void) {
    table[position] = 1;
    position = NEXT(position);
}

NOINLINE void *walk(void *unused) {
    for (long left = stores; left > 0; left--) store();
    return unused;
}

NOINLINE void second_walk(void) { walk(NULL); }

NOINLINE void third_walk(void) { walk(NULL); }

// It has no conditional branch, and so next to no packets. A division by zero ends it.
static void walk_without_packets(void) {
    for (volatile long left = stores, quotient;; quotient = stores / --left) {
        table[position] = 1;
        position = NEXT(position);
    }
}

int main(int count, char **arguments) {
    const char *mode = arguments[1];
    stores = atol(arguments[2]);
    if (!strcmp(mode, "without-packets")) walk_without_packets();
    if (!strcmp(mode, "endless")) {
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        CHECK(write(1, "", 1) == 1);
        for (;; usleep(1000)) walk(NULL);
    }
    if (!strcmp(mode, "family")) {
        pthread_t threads[] = {start(walk, NULL), start(walk, NULL)};
        pid_t child = fork();
        walk(NULL);
        if (child == 0) execl(arguments[0], arguments[0], "thrice", arguments[2], NULL);
        CHECK(status_of(child) == 0 && !pthread_join(threads[0], NULL) && !pthread_join(threads[1], NULL));
        return 0;
    }
    walk(NULL);
    second_walk();
    third_walk();
    if (!strcmp(mode, "crash")) *(volatile int *)8 = 1;
}
