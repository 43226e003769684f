// Reads three MSRs fifty times each, and then has a child fail to open a file.
// With an argument, it first says that it is ready and waits for a byte.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EFER = 0xc0000080u, LSTAR = 0xc0000082u, FS_BASE = 0xc0000100u };

__attribute__((noinline)) static int read_one(int device, unsigned number) {
    unsigned long value;
    return pread(device, &value, sizeof value, number) == sizeof value;
}

__attribute__((noinline)) static int read_all(int device) {
    return read_one(device, EFER) + read_one(device, LSTAR) + read_one(device, FS_BASE);
}

int main(int count, char **arguments) {
    char byte;
    if (count > 1 && (write(1, "ready\n", 6) != 6 || read(0, &byte, 1) != 1)) return 1;
    int device = open("/dev/cpu/0/msr", O_RDONLY);
    for (int round = 0; round < 50; round++)
        if (read_all(device) != 3) return 2;
    if (fork() == 0) _exit(open("/dev/null/absent", O_RDONLY) >= 0);
    return wait(0) < 0;
}
