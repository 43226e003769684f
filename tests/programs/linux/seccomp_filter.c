// A filter kills for any syscall that is not listed, and traps one. New code, a full log and a fork follow.
#include "../common.h"

#include <linux/filter.h>
#include <linux/seccomp.h>

#define ON(name, action) BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##name, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_##action)

static void on_trap(int signal, siginfo_t *info, void *context) {
    CHECK(info->si_call_addr == (void *)REGISTER(context, RIP) && info->si_syscall == SYS_getppid);
    REGISTER(context, RAX) = 4242;
}

int main(int count, char **arguments) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), ON(fork, ALLOW), ON(wait4, ALLOW), ON(exit_group, ALLOW), ON(write, ALLOW),
        ON(rt_sigreturn, ALLOW), ON(getppid, TRAP), ON(getuid, ERRNO | EPERM), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
    };
    handle(SIGSYS, on_trap, 0);
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){sizeof rules / sizeof *rules, rules}) == 0);
    CHECK(getppid() == 4242 && syscall(SYS_getuid) == -1 && errno == EPERM);
    for (volatile int n = 0; n < (count > 1 ? 0 : 5000000); n++) {}
    pid_t child = syscall(SYS_fork);
    if (!child) syscall(SYS_futex, 0, 0, 0, 0, 0, 0), _exit(0);
    CHECK(status_of(child) == 128 + SIGSYS);
}
