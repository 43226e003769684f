// Runs generated code that is protected ("flip"), always writable ("rwx"), or writable and logged ("jitdump").
// Each of two versions at one address is a run of nops and a return: 10 nops, then 20.
#include <assert.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static int open_jitdump(void) {
    int file = open("jit-1.dump", O_RDWR | O_CREAT | O_TRUNC, 0600);
    uint32_t header[10] = {0x4a695444, 1, sizeof header, 62};
    assert(write(file, header, sizeof header) == sizeof header);
    assert(mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) != MAP_FAILED);
    return file;
}

static void log_code(int file, char *code, uint64_t length) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    // Kind and size, time, process and thread, the address twice, length, index. Then the name and the code.
    uint64_t load[7] = {(sizeof load + sizeof "nops" + length) << 32, now.tv_sec * 1000000000 + now.tv_nsec, 0,
                        (uint64_t)code, (uint64_t)code, length};
    assert(write(file, load, sizeof load) + write(file, "nops", sizeof "nops") + write(file, code, length) > 0);
}

int main(int count, char **arguments) {
    if (count < 2) return 0;
    int flips = !strcmp(arguments[1], "flip"), log = !strcmp(arguments[1], "jitdump") ? open_jitdump() : -1;
    int protection = PROT_READ | PROT_WRITE | (flips ? 0 : PROT_EXEC);
    char *code = mmap((void *)0x10000000, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    for (int nops = 10; nops <= 20; nops += 10) {
        memset(code, 0x90, nops);
        code[nops] = 0xc3;
        if (flips) mprotect(code, 4096, PROT_READ | PROT_EXEC);
        if (log >= 0) log_code(log, code, nops + 1);
        usleep(1000);
        ((void (*)(void))code)();
        // The recorder needs a moment to copy the code.
        usleep(500000);
        if (flips) mprotect(code, 4096, protection);
    }
}
