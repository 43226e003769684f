// Strict mode leaves only read, write, exit and sigreturn, and takes the clock away.
#include "../common.h"

int main(void) {
    if (prctl(PR_SET_SECCOMP, 1)) return 0;
    CHECK(write(1, "strict\n", 7) == 7);
    syscall(SYS_exit, 0);
}
