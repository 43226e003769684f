// A benchmark whose work and ending come from the file `job`, so that its command line can stay the same.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static volatile long sink;

__attribute__((noipa)) void measured(long rounds) {
    for (long round = 0; round < rounds; round++) sink += round;
}

extern void same_as_measured(long rounds) __attribute__((alias("measured")));

__attribute__((noipa)) void ballast(void) {
    for (long round = 0; round < 100000; round++) sink ^= round;
}

int main(void) {
    long rounds;
    char ending[16];
    FILE *job = fopen("job", "r");
    if (!job || fscanf(job, "%ld %15s", &rounds, ending) != 2) return 2;
    if (!strcmp(ending, "fails")) return 1;
    if (!strcmp(ending, "crashes")) __builtin_trap();
    measured(rounds);
    ballast();
    return 0;
}
