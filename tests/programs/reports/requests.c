// Of 1,000 requests, one sleeps and one takes a long path.
#include <time.h>

volatile long sink;

__attribute__((noipa)) void parse(void) {
    for (int i = 0; i < 200; i++) sink += i;
}

__attribute__((noipa)) void wait_for_disk(void) {
    nanosleep(&(struct timespec){.tv_nsec = 400000000}, 0);
}

__attribute__((noipa)) void rebuild_index(void) {
    for (long i = 0; i < 60000000; i++) sink += i;
}

__attribute__((noipa)) void handle(int request) {
    parse();
    if (request == 300) wait_for_disk();
    if (request == 700) rebuild_index();
}

int main(void) {
    for (int request = 0; request < 1000; request++) handle(request);
    return 0;
}
