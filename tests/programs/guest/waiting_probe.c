// Says that it is ready, waits for a byte, runs a cache-timing probe 1,000 times, and says that it is done.
// Built without FLUSH, it is a look-alike.
#include <unistd.h>
#include <x86intrin.h>

static volatile char line[64];

__attribute__((noinline)) static unsigned long probe(void) {
    unsigned long before = __rdtsc();
#ifdef FLUSH
    _mm_clflush((void *)line);
#endif
    line[0]++;
    return __rdtsc() - before;
}

int main(void) {
    char byte;
    if (write(1, "ready\n", 6) != 6 || read(0, &byte, 1) != 1) return 1;
    for (int round = 0; round < 1000; round++) {
        line[1] = probe();
        // Sleeping puts context switches between the probes.
        if (round % 100 == 0) usleep(100);
    }
    if (write(1, "done\n", 5) != 5) return 1;
    return read(0, &byte, 1) < 0;
}
