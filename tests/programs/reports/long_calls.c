// Fills several chunks with calls, tail calls and recursion, and then makes a syscall two calls deep.
#include <unistd.h>

static volatile int sink;

__attribute__((noinline)) static void leaf(void) { sink++; }

static void (*volatile chosen)(void) = leaf;

__attribute__((noinline)) static void forward(void) { chosen(); }

__attribute__((noinline)) static void descend(int depth) {
    if (depth > 0) {
        descend(depth - 1);
    }
    forward();
    sink++;
}

__attribute__((noinline)) static void finish(void) { sink = getppid(); }

int main(void) {
    for (int round = 0; round < 600; round++) {
        descend(2000);
    }
    finish();
    return 0;
}
