// Two threads take turns, and each turn makes a syscall that says whose it is.
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

static sem_t turn[2];

__attribute__((noipa)) void *play(void *argument) {
    long own = (long)argument;
    for (int round = 0; round < 20; round++) {
        sem_wait(&turn[own]);
        close(100 + 2 * round + own);
        sem_post(&turn[!own]);
    }
    return 0;
}

int main(void) {
    pthread_t other;
    sem_init(&turn[0], 0, 1);
    sem_init(&turn[1], 0, 0);
    pthread_create(&other, 0, play, (void *)1);
    play(0);
    return pthread_join(other, 0);
}
