// Calls getppid every 20 ms, and prints a line each time. With the argument "traced" it ends once it is no longer
// traced. With "consent" it lets anybody trace it.
#include "../common.h"

static int is_traced(void) {
    char status[1024] = "";
    int file = open("/proc/self/status", O_RDONLY);
    CHECK(read(file, status, sizeof status - 1) > 0 && close(file) == 0);
    return !strstr(status, "TracerPid:\t0\n");
}

int main(int count, char **arguments) {
    const char *mode = count > 1 ? arguments[1] : "";
    if (!strcmp(mode, "consent")) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    do {
        getppid();
        CHECK(write(1, "tick\n", 5) == 5 && usleep(20000) == 0);
    } while (strcmp(mode, "traced") || is_traced());
    puts("untraced");
}
