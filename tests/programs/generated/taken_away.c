// Takes away code that has run, in the way named, and expects the next call to fault.
#include "../common.h"

#include <sys/uio.h>

enum { GUARD_INSTALL = 102, I386_MUNMAP = 91 };

static void on_fault(int signal, siginfo_t *info, void *context) { _exit(0); }

int main(int count, char **arguments) {
    unsigned char *code = mmap(NULL, 4096, RWX, MAP_PRIVATE | MAP_ANONYMOUS | MAP_32BIT, -1, 0);
    generate(code, 1);
    CHECK(mprotect(code, 4096, PROT_READ | PROT_EXEC) == 0 && run(code) == 1);
    long result = -1;
    if (!strcmp(arguments[1], "madvise")) {
        result = madvise(code, 4096, GUARD_INSTALL);
    } else if (!strcmp(arguments[1], "process_madvise")) {
        int self = syscall(SYS_pidfd_open, getpid(), 0);
        result = syscall(SYS_process_madvise, self, &(struct iovec){code, 4096}, 1, GUARD_INSTALL, 0);
    } else {
        __asm__ volatile("int $0x80" : "=a"(result) : "a"(I386_MUNMAP), "b"(code), "c"(4096) : "memory");
    }
    if (result < 0) return 77;
    handle(SIGSEGV, on_fault, 0);
    return run(code);
}
