// The guide's program: it serves 1,000 requests, of which one is slow. With any argument, it then crashes.
#include <stdio.h>
#include <unistd.h>

static unsigned checksum(unsigned seed) {
    for (int round = 0; round < 100; round++) seed = seed * 31 + round;
    return seed;
}

static void reload_settings(void) { usleep(100000); }

static unsigned handle(int request) {
    if (request == 700) reload_settings();
    return checksum(request);
}

static void store(unsigned *place, unsigned value) { *place = value; }

int main(int count, char **arguments) {
    unsigned sum = 0;
    for (int request = 0; request < 1000; request++) sum += handle(request);
    store(count > 1 ? NULL : &sum, sum);
    printf("%s: %u\n", arguments[0], sum);
}
