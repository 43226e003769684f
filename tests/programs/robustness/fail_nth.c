// fail_nth SYSCALL N once|always PTREC [ARG]...: runs ptrec, and makes its supervisor's Nth call of that syscall fail.
// With "always", all later calls of it fail too. Its last line on standard error says whether there was an Nth call.
// Without arguments, it lists the syscalls that it knows.
#include "../common.h"

#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/user.h>

#define OPERATION(name, error) {SYS_##name, #name, error}
static const struct operation {
    long number;
    const char *name;
    int error;
} operations[] = {
    OPERATION(ptrace, EIO),       OPERATION(wait4, ENOMEM),
    OPERATION(open, EMFILE),      OPERATION(openat, EMFILE),    OPERATION(pipe2, EMFILE),
    OPERATION(read, EIO),         OPERATION(pread64, EIO),      OPERATION(lseek, EIO),
    OPERATION(write, ENOSPC),     OPERATION(pwrite64, EIO),     OPERATION(getdents64, EIO),
    OPERATION(statx, ENOMEM),     OPERATION(fstat, ENOMEM),     OPERATION(newfstatat, ENOMEM),
    OPERATION(readlink, ENOMEM),  OPERATION(getxattr, ENOMEM),  OPERATION(flock, ENOLCK),
    OPERATION(mkdir, ENOSPC),     OPERATION(mkdirat, ENOSPC),   OPERATION(renameat, ENOSPC),
    OPERATION(renameat2, ENOSPC), OPERATION(unlinkat, EIO),     OPERATION(mmap, ENOMEM),
    OPERATION(shmget, ENOSPC),    OPERATION(shmat, ENOMEM),     OPERATION(shmctl, ENOMEM),
    OPERATION(clone, EAGAIN),     OPERATION(clone3, EAGAIN),
};

#define OPERATIONS (sizeof operations / sizeof *operations)

static const struct operation *operation_of(const struct user_regs_struct *registers) {
    long number = registers->orig_rax;
    // Messages and the heap are not what is tested here.
    if ((number == SYS_write && registers->rdi == 2) || (number == SYS_mmap && registers->r10 & MAP_ANONYMOUS))
        return NULL;
    for (size_t index = 0; index < OPERATIONS; index++)
        if (operations[index].number == number) return &operations[index];
    return NULL;
}

// Follows ptrec up to its fork, lets it go, and returns the supervisor, stopped.
static pid_t catch_supervisor(pid_t front) {
    int status;
    unsigned long supervisor;
    CHECK(waitpid(front, &status, 0) == front && ptrace(PTRACE_SETOPTIONS, front, 0, PTRACE_O_TRACEFORK) == 0);
    CHECK(ptrace(PTRACE_CONT, front, 0, 0) == 0 && waitpid(front, &status, 0) == front);
    CHECK(status >> 16 == PTRACE_EVENT_FORK && ptrace(PTRACE_GETEVENTMSG, front, 0, &supervisor) == 0);
    CHECK(ptrace(PTRACE_DETACH, front, 0, 0) == 0 && waitpid(supervisor, &status, __WALL) > 0);
    // The supervisor's own children are for it to trace.
    CHECK(ptrace(PTRACE_SETOPTIONS, supervisor, 0, PTRACE_O_TRACESYSGOOD) == 0);
    return supervisor;
}

int main(int count, char **arguments) {
    if (count == 1) {
        for (size_t index = 0; index < OPERATIONS; index++) puts(operations[index].name);
        return 0;
    }
    long until_failure = atol(arguments[2]);
    int is_always = !strcmp(arguments[3], "always"), is_in_syscall = 0, signal = 0, status;
    const struct operation *failed = NULL, *failing = NULL;
    pid_t front = fork();
    if (!front) ptrace(PTRACE_TRACEME, 0, 0, 0), execv(arguments[4], arguments + 4), _exit(127);
    pid_t supervisor = catch_supervisor(front);

    while (ptrace(PTRACE_SYSCALL, supervisor, 0, signal) == 0 && waitpid(supervisor, &status, __WALL) > 0 &&
           WIFSTOPPED(status)) {
        signal = WSTOPSIG(status) == (SIGTRAP | 0x80) ? 0 : WSTOPSIG(status);
        if (signal) continue;
        is_in_syscall = !is_in_syscall;
        if (!is_in_syscall && failing) {
            CHECK(ptrace(PTRACE_POKEUSER, supervisor, offsetof(struct user, regs.rax), (long)-failing->error) == 0);
            failing = NULL;
            if (!is_always) {
                CHECK(ptrace(PTRACE_DETACH, supervisor, 0, 0) == 0);
                break;
            }
        } else if (is_in_syscall) {
            struct user_regs_struct registers;
            CHECK(ptrace(PTRACE_GETREGS, supervisor, 0, &registers) == 0);
            const struct operation *operation = operation_of(&registers);
            if (!operation || strcmp(operation->name, arguments[1]) || --until_failure > 0) continue;
            // A tracer that can never again use ptrace cannot let go, and a segment that is not removed stays.
            if (operation->number == SYS_ptrace || operation->number == SYS_wait4 || operation->number == SYS_shmctl)
                is_always = 0;
            failed = failing = operation;
            CHECK(ptrace(PTRACE_POKEUSER, supervisor, offsetof(struct user, regs.orig_rax), -1L) == 0);
        }
    }
    status = status_of(front);
    fprintf(stderr, "failed: %s\n", failed ? failed->name : "nothing");
    return status;
}
