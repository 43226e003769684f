// fork, vfork, clone3 and posix_spawn, and an exec of this same program.
#include "../common.h"

#include <linux/sched.h>
#include <spawn.h>

static volatile int shared;

int main(int count, char **arguments) {
    if (count > 1) return 4;
    pid_t child;
    if (!(child = fork())) _exit(shared = 1);
    CHECK(status_of(child) == 1 && shared == 0);
    if (!(child = vfork())) _exit(shared = 2);
    CHECK(status_of(child) == 2 && shared == 2);
    struct clone_args how = {.exit_signal = SIGCHLD};
    if (!(child = syscall(SYS_clone3, &how, sizeof how))) _exit(3);
    CHECK(child < 0 ? errno == ENOSYS : status_of(child) == 3);
    char *again[] = {arguments[0], "again", NULL};
    CHECK(posix_spawn(&child, again[0], NULL, NULL, again, environ) == 0 && status_of(child) == 4);
}
