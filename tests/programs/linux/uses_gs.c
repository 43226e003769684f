// GS holds a base of the program's own, in every form of operand, and in a handler and a new thread.
#include "../common.h"

#include <asm/prctl.h>
#include <sys/auxv.h>

static long first[4] = {1, 2, 3}, second[4] = {4};

static NOINLINE long seven(void) { return 7; }

static void *read_first_word(void *unused) {
    __asm__ volatile("mov %%gs:0, %0" : "=r"(unused));
    return unused;
}

static void on_signal(int signal, siginfo_t *info, void *context) { CHECK(read_first_word(NULL) == (void *)1); }

int main(int count, char **arguments) {
    long value, *base = first;
    CHECK(syscall(SYS_arch_prctl, ARCH_GET_GS, &base) == 0 && base == NULL);
    first[3] = (long)seven;
    syscall(SYS_arch_prctl, ARCH_SET_GS, first);
    __asm__ volatile("mov $8, %%r11d; mov $1, %%r10d; mov %%gs:(%%r11, %%r10, 8), %0; add %%gs:(%%r11), %0;"
                     "add %%gs:(, %%r10, 8), %0; xor %%esi, %%esi; add %%gs:(%%esi), %0; mov %0, %%rdi;"
                     "gs lodsq; add %%rdi, %0" : "=&a"(value) : : "rsi", "rdi", "r10", "r11", "memory");
    CHECK(value == 3 + 2 + 2 + 1 + 1);
    __asm__ volatile("call *%%gs:24" : "=a"(value) : : "memory");
    CHECK(value == 7);
    handle(SIGUSR1, on_signal, 0);
    raise(SIGUSR1);
    if (count == 1) CHECK(pthread_join(start(read_first_word, NULL), (void **)&value) == 0 && value == 1);
    if (getauxval(AT_HWCAP2) & 2) {
        __asm__ volatile("rdgsbase %0; wrgsbase %1" : "=&r"(base) : "r"(second));
        CHECK(base == first && read_first_word(NULL) == (void *)4);
    }
}
