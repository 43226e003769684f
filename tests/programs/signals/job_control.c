// A busy child really stops, its parent sees that, and it goes on after SIGCONT.
#include "../common.h"

int main(void) {
    volatile long *count = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int status;
    pid_t child = fork();
    while (!child) ++*count;
    for (int round = 0; round < 3; round++) {
        for (long seen = *count; *count == seen;) usleep(1000);
        kill(child, SIGSTOP);
        CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
        long stopped_at = *count;
        usleep(20000);
        CHECK(*count == stopped_at);
        kill(child, SIGCONT);
        CHECK(waitpid(child, &status, WCONTINUED) == child && WIFCONTINUED(status));
    }
    kill(child, SIGKILL);
    CHECK(status_of(child) == 128 + SIGKILL);
}
