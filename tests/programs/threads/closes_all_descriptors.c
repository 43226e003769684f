// Finds no descriptor of the recorder's, closes all, and goes on to new code, threads and processes.
#include "../common.h"

static void *nothing(void *unused) { return unused; }

int main(void) {
    for (int descriptor = 3; descriptor < 256; descriptor++) {
        if (close(descriptor) == 0) dprintf(1, "%d was open\n", descriptor);
    }
    close(0), close(1), close(2);
    pthread_join(start(nothing, NULL), NULL);
    pid_t child = fork();
    if (!child) _exit(7);
    CHECK(status_of(child) == 7);
}
