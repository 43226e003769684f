// The child writes a file after its parent has gone.
#include "../common.h"

int main(void) {
    pid_t parent = getpid();
    if (fork()) return 0;
    while (getppid() == parent) usleep(1000);
    CHECK(creat("orphan", 0600) >= 0);
}
