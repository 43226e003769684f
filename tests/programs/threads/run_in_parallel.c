// Two threads that can only finish if both run at once.
#include "../common.h"

static _Atomic long turn;

static void *play(void *side) {
    for (long round = 0; round < 40; round++) {
        // On a busy machine a turn takes a time slice, in which a bare loop would run millions of instructions.
        while (turn != 2 * round + (long)side) __builtin_ia32_pause(), LET_OTHERS_STEP();
        turn++;
    }
    return NULL;
}

int main(void) {
    pthread_t other = start(play, (void *)1);
    play(NULL);
    pthread_join(other, NULL);
}
