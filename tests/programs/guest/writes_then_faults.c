// Makes 20 equal writes and 100 page faults. A second process on the same CPU reads each write, and so preempts it.
#define _GNU_SOURCE
#include <assert.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

enum { WRITES = 20, FAULTS = 100, PAGE = 4096 };

int main(void) {
    cpu_set_t first;
    CPU_ZERO(&first);
    CPU_SET(0, &first);
    int ends[2];
    char byte = 0;
    assert(sched_setaffinity(0, sizeof first, &first) == 0 && pipe(ends) == 0);
    pid_t reader = fork();
    if (reader == 0) {
        for (int turn = 0; turn < WRITES; turn++) assert(read(ends[0], &byte, 1) == 1);
        _exit(0);
    }
    assert(sched_setscheduler(reader, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}) == 0);
    for (int turn = 0; turn < WRITES; turn++) assert(write(ends[1], &byte, 1) == 1);

    volatile char *fresh = mmap(0, FAULTS * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int page = 0; page < FAULTS; page++) fresh[page * PAGE] = 1;
}
