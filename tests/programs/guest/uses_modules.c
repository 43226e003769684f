// Loads the kernel module msr and reads through it, then unloads it and does the same with cpuid, which may take its
// place in memory. The arguments are the two modules' files.
#include <assert.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { IA32_TSC = 0x10, READS = 10 };

// ptrec reads the kernel's new code before it lets a process exit, so this waits until it has.
static void wait_for_recorder(void) {
    int ends[2];
    char byte;
    assert(pipe(ends) == 0);
    if (fork() == 0) _exit(0);
    close(ends[1]);
    assert(read(ends[0], &byte, 1) == 0);
}

static void load_and_read(const char *module, const char *device, int size, int position) {
    assert(syscall(SYS_finit_module, open(module, O_RDONLY), "", 0) == 0);
    int file = open(device, O_RDONLY);
    char value[16];
    for (int turn = 0; turn < READS; turn++) assert(pread(file, value, size, position) == size);
    wait_for_recorder();
    for (int turn = 0; turn < READS; turn++) assert(pread(file, value, size, position) == size);
    close(file);
}

int main(int count, char **modules) {
    load_and_read(modules[1], "/dev/cpu/0/msr", 8, IA32_TSC);
    assert(syscall(SYS_delete_module, "msr", 0) == 0);
    wait_for_recorder();
    load_and_read(modules[2], "/dev/cpu/0/cpuid", 16, 0);
}
