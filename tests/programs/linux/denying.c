// denying NAME COMMAND...: runs a command under a seccomp filter that refuses something, as containers do.
#include "../common.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/personality.h>

int main(int count, char **arguments) {
    int is_personality = !strcmp(arguments[1], "personality");
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ, is_personality ? SYS_personality : SYS_clone3, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args)),
        // Asking for the present personality is allowed.
        BPF_JUMP(BPF_JMP | BPF_JEQ, 0xffffffff, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
    };
    personality(PER_LINUX);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, rules}) == 0);
    execvp(arguments[2], arguments + 2);
    return 127;
}
