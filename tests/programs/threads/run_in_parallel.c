// Two threads that can only finish if both run at once.
#include "../common.h"

static _Atomic long turn;

static void *play(void *side) {
    for (long round = 0; round < 100; round++) {
        while (turn != 2 * round + (long)side) LET_OTHERS_STEP();
        turn++;
    }
    return NULL;
}

int main(void) {
    pthread_t other = start(play, (void *)1);
    play(NULL);
    pthread_join(other, NULL);
}
