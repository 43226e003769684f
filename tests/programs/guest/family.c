// Two threads, a forked child, and a child that execs. Each calls `work` once, on alternating CPUs.
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

// Runs exactly 1 + 2 * 10000 + 1 instructions.
void work(void);
__asm__(".type work, @function\nwork: mov $10000, %ecx\n1: dec %ecx\njnz 1b\nret\n.size work, . - work");

static void *work_on(void *cpu) {
    cpu_set_t set = {0};
    CPU_SET((long)cpu, &set);
    assert(sched_setaffinity(0, sizeof set, &set) == 0);
    work();
    return 0;
}

int main(int count, char **arguments) {
    if (count > 1) return work_on((void *)1) != 0;
    pthread_t threads[2];
    for (long cpu = 0; cpu < 2; cpu++) pthread_create(&threads[cpu], 0, work_on, (void *)cpu);
    if (fork() == 0) _exit(work_on(0) != 0);
    if (fork() == 0) execl(arguments[0], arguments[0], "child", (char *)0);
    for (int cpu = 0; cpu < 2; cpu++) pthread_join(threads[cpu], 0);
    for (int status; wait(&status) > 0;) assert(status == 0);
    work();
}
