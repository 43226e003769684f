// glibc does without restartable sequences, and sched_getcpu still works.
#include "../common.h"

int main(void) {
    static char area[32] __attribute__((aligned(32)));
    CHECK(syscall(SYS_rseq, area, sizeof area, 0, 0) == -1 && errno == ENOSYS);
    CHECK(sched_getcpu() >= 0);
}
