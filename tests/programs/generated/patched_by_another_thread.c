// A thread spins in a jump to itself until another patches it away. Then a hot function keeps changing.
#include "../common.h"

static volatile int seen;

static void *follow(void *code) {
    seen = -1;
    run(code);
    while (seen < 20) seen = run(code + 64 + 3);
    return NULL;
}

int main(void) {
    unsigned char *code = memcpy(anonymous(RWX), "\xeb\xfe\xc3", 3);
    generate(code + 64 + 3, 0);
    pthread_t follower = start(follow, code);
    do usleep(20000);
    while (!seen);
    *(volatile short *)code = 0x9090;
    for (int value = 1; value <= 20; value++) {
        *(volatile int *)(code + 64 + 4) = value;
        while (seen != value) usleep(1000);
    }
    pthread_join(follower, NULL);
}
