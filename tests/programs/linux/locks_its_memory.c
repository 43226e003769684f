// Locks all its memory, now and in future, and prints how much is locked as it goes on.
#include "../common.h"

static void *nothing(void *unused) { return unused; }

static long locked_kilobytes(void) {
    static char status[4096];
    int file = open("/proc/self/status", O_RDONLY);
    CHECK(read(file, status, sizeof status - 1) > 0 && close(file) == 0);
    return atol(strstr(status, "VmLck:") + strlen("VmLck:"));
}

int main(int count, char **arguments) {
    // With an argument, it is too large by itself.
    if (count > 1) mmap(NULL, 64 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mlockall(MCL_CURRENT | MCL_FUTURE)) return printf("refused with %d\n", errno), 0;
    long at_first = locked_kilobytes();
    CHECK(at_first > 500 && at_first < 4000);
    unsigned char *code = anonymous(RWX);
    generate(code, 2);
    CHECK(run(code) == 2);
    printf("%ld more\n", locked_kilobytes() - at_first);

    pthread_attr_t small;
    pthread_t threads[12];
    pthread_attr_init(&small), pthread_attr_setstacksize(&small, 32 << 10);
    for (int index = 0; index < 12; index++) CHECK(pthread_create(&threads[index], &small, nothing, NULL) == 0);
    for (int index = 0; index < 12; index++) pthread_join(threads[index], NULL);
    CHECK(locked_kilobytes() - at_first < 1000);

    // Without MCL_FUTURE, a later call ends it.
    CHECK(mlockall(MCL_CURRENT) == 0);
    long at_last = locked_kilobytes();
    CHECK(anonymous(PROT_READ) != MAP_FAILED && locked_kilobytes() == at_last);
}
