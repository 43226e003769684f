// Runs each of its stages under another name: set by itself, set by another thread, and set by an exec.
#define _GNU_SOURCE
#include <assert.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#define STAGE(name) \
    __attribute__((noipa)) void name(void) { for (volatile int turn = 0; turn < 1000; turn++); }
STAGE(as_started)
STAGE(as_first)
STAGE(as_second)
STAGE(as_inherited)
STAGE(as_given)
STAGE(as_executed)

static sem_t has_begun, is_renamed;

// Without the thread's own syscall events, a name is placed by the packets' coarse time. LINGER lets that time move on.
static void set_name(const char *name) {
    int lingers = getenv("LINGER") != NULL;
    prctl(PR_SET_NAME, name);
    if (lingers) usleep(1000);
}

static void *worker(void *program) {
    as_inherited();
    sem_post(&has_begun);
    sem_wait(&is_renamed);
    as_given();
    execl(program, program, (char *)0);
    _exit(1);
}

// The argument is a second name of this program, which the worker runs.
int main(int count, char **arguments) {
    if (count == 1) {
        as_executed();
        return 0;
    }
    getppid();
    as_started();
    set_name("first");
    as_first();
    set_name("second");
    as_second();

    pthread_t thread;
    sem_init(&has_begun, 0, 0);
    sem_init(&is_renamed, 0, 0);
    pthread_create(&thread, 0, worker, arguments[1]);
    sem_wait(&has_begun);
    assert(pthread_setname_np(thread, "given") == 0);
    sem_post(&is_renamed);
    pause();
}
