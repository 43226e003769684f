// Kills children after a range of delays, while they do what keeps the supervisor busy with them.
#include "../common.h"

static void *idle(void *unused) {
    for (;;) pause();
}

int main(int count, char **arguments) {
    if (count > 1) execv(arguments[0], arguments);
    volatile int *has_begun = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_attr_t small;
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 64 << 10);
    for (int round = 0; round < 80; round++) {
        *has_begun = 0;
        pid_t child = fork();
        if (!child) {
            CHECK(pthread_create(&(pthread_t){0}, &small, idle, NULL) == 0);
            *has_begun = 1;
            if (round % 2) execl(arguments[0], arguments[0], "again and again", NULL);
            for (;;) mlockall(MCL_CURRENT | MCL_ONFAULT);
        }
        while (!*has_begun) usleep(200);
        usleep(round * 150);
        CHECK(kill(child, SIGKILL) == 0 && status_of(child) == 128 + SIGKILL);
    }
    puts("finished");
}
