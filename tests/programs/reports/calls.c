// Plain calls, recursion, a call through a pointer, and code that never runs.
#include <stdio.h>
#include <stdlib.h>

#ifndef ROUNDS
#define ROUNDS 100
#endif

static long leaf(long x) {
    if (x % 4 == 0)
        return x / 4;
    return 3 * x + 1;
}

static long fibonacci(long n) {
    if (n < 2)
        return n;
    return fibonacci(n - 1) + fibonacci(n - 2);
}

static long repeat(long (*step)(long), long times) {
    long sum = 0;
    for (long i = 0; i < times; i++)
        sum += step(i);
    return sum;
}

void never_called(void) {
    puts("never");
}

int main(int argc, char **argv) {
    long sum = repeat(leaf, ROUNDS);
    sum += fibonacci(10);
    if (argc > 5) {
        never_called();
        exit(1);
    }
    printf("%ld\n", sum);
    return 0;
}
