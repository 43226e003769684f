// The guide's program for `simulate`. The fewer instructions one of its three functions runs, the longer it takes.
// With -DFIXED, the first goes along the rows and the second gets sorted input.
#include <stdio.h>
#include <string.h>

#define SEPARATE __attribute__((noinline))
enum { SIDE = 1024, SAMPLES = 3 << 18, ROUNDS = 1 << 20 };

int grid[SIDE][SIDE];
unsigned char samples[SAMPLES];
volatile int large;

// Each load is in another cache line than the one before.
SEPARATE static long sum_grid(void) {
    long sum = 0;
    for (int x = 0; x < SIDE; x++)
        for (int y = 0; y < SIDE; y++)
#ifdef FIXED
            sum += grid[x][y];
#else
            sum += grid[y][x];
#endif
    return sum;
}

// Its branch goes either way at random.
SEPARATE static void count_large(void) {
    for (int index = 0; index < SAMPLES; index++)
        if (samples[index] >= 128) large++;
}

// Its branch has a pattern, and it touches no memory.
SEPARATE static unsigned add_most(void) {
    unsigned sum = 0;
    for (unsigned round = 0; round < ROUNDS; round++) {
        if (round % 4 != 3) __asm__ volatile("");
        else sum ^= round;
        sum += round;
    }
    return sum;
}

int main(void) {
    unsigned long random = 1;
    for (int index = 0; index < SAMPLES; index += sizeof random) {
#ifdef FIXED
        random = index < SAMPLES / 2 ? 0 : ~0ul;
#else
        random ^= random << 13;
        random ^= random >> 7;
        random ^= random << 17;
#endif
        memcpy(&samples[index], &random, sizeof random);
    }
    for (int row = 0; row < SIDE; row++) grid[row][row] = row;
    count_large();
    printf("%ld %d %u\n", sum_grid(), large, add_most());
}
