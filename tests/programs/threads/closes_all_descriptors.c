// Finds no descriptor of the recorder's, closes all, and goes on to new code, threads and processes.
#include "../common.h"

static void *nothing(void *unused) { return unused; }

int main(void) {
    for (int descriptor = 0; descriptor < 1024; descriptor++) printf("%s", close(descriptor < 2 ? -1 : descriptor) ? "" : "open ");
    fflush(stdout);
    close(0), close(1);
    pthread_join(start(nothing, NULL), NULL);
    pid_t child = fork();
    if (!child) _exit(7);
    CHECK(status_of(child) == 7);
}
