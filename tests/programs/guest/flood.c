// On each of two CPUs, a thread writes trace faster than a small ring can be emptied. Then it goes on slowly.
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

static void nothing(void) {}
static void (*volatile indirect)(void) = nothing;

__attribute__((noinline)) void afterwards(void) { indirect(); }

static void *flood(void *cpu) {
    cpu_set_t set = {0};
    CPU_SET((long)cpu, &set);
    assert(sched_setaffinity(0, sizeof set, &set) == 0);
    // The recorder cannot take this CPU from a real-time thread.
    assert(sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){1}) == 0);
    for (int i = 0; i < 2000000; i++) indirect();
    for (int round = 0; round < 20; round++) {
        usleep(20000);
        for (int i = 0; i < 200; i++) afterwards();
    }
    return 0;
}

int main(void) {
    pthread_t threads[2];
    for (long cpu = 0; cpu < 2; cpu++) pthread_create(&threads[cpu], 0, flood, (void *)cpu);
    for (int cpu = 0; cpu < 2; cpu++) pthread_join(threads[cpu], 0);
}
