// A store and a long `rep` fault, and complete after the handler has made the pages writable.
#include "../common.h"

static int faults;

static void allow(int signal, siginfo_t *info, void *context) {
    faults++;
    mprotect((void *)((long)info->si_addr & ~4095L), 4096, PROT_READ | PROT_WRITE);
}

int main(void) {
    char *pages = mmap(NULL, 4 * 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *cursor = pages;
    long length = 4 * 4096;
    handle(SIGSEGV, allow, 0);
    *(volatile char *)pages = 1;
    __asm__ volatile("rep stosb" : "+D"(cursor), "+c"(length) : "a"(9) : "memory");
    CHECK(*(volatile int *)&faults == 4 && pages[4 * 4096 - 1] == 9);
}
