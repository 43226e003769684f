// Dies in the way that its argument names.
#include <assert.h>
#include <stdlib.h>
#include <string.h>

__attribute__((noipa)) void wild(void (*function)(void)) { function(); }

__attribute__((noipa)) void smash(long address) {
    long *frame = __builtin_frame_address(0);
    frame[1] = address;
}

__attribute__((noipa)) int load(int *pointer) { return *pointer; }

__attribute__((naked)) void trap_at_entry(void) { __asm__("ud2"); }

__attribute__((noipa)) int pong(int depth);
__attribute__((noipa)) int ping(int depth) { return pong(depth + 1) + 1; }
__attribute__((noipa)) int pong(int depth) { return ping(depth + 1) + 1; }

// Calls itself from two places, in an order that never repeats.
__attribute__((noipa)) int wander(unsigned seed) {
    seed = seed * 1103515245 + 12345;
    if (seed >> 31) return wander(seed) + 1;
    return wander(seed) + 2;
}

__attribute__((noipa)) void middle(const char *way) {
    if (!strcmp(way, "wild")) wild((void (*)(void))0xdead0000);
    if (!strcmp(way, "smash")) smash(0x41414141);
    if (!strcmp(way, "smash-high")) smash(0x4141414141414141);
    if (!strcmp(way, "load")) load((int *)0x1234);
    if (!strcmp(way, "entry")) trap_at_entry();
    if (!strcmp(way, "abort")) abort();
    if (!strcmp(way, "assert")) assert(load(&(int){0}));
    if (!strcmp(way, "overflow")) ping(0);
    if (!strcmp(way, "irregular")) wander(0);
}

int main(int argc, char **argv) {
    middle(argv[1]);
    return 0;
}
