// For programs that check themselves: they exit with 0 only if every CHECK holds.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (dprintf(2, "%s:%d: %s\n", __FILE__, __LINE__, #condition), _exit(1)))
#define RWX (PROT_READ | PROT_WRITE | PROT_EXEC)
#define REGISTER(context, name) (((ucontext_t *)(context))->uc_mcontext.gregs[REG_##name])
// Under the `step` engine, a thread that spins leaves the others hardly any steps. So there it pauses at each turn.
#ifdef STEPPED
#define LET_OTHERS_STEP() usleep(500)
#else
#define LET_OTHERS_STEP() (void)0
#endif
#define NOINLINE __attribute__((noipa))

static inline void handle(int signal, void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    CHECK(sigaction(signal, &action, NULL) == 0);
}

static inline void every(long microseconds) {
    struct itimerval timer = {{0, microseconds}, {0, microseconds}};
    CHECK(setitimer(ITIMER_REAL, &timer, NULL) == 0);
}

// The status of a child that exits, or 128 plus its signal.
static inline int status_of(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static inline pthread_t start(void *(*work)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0);
    return thread;
}

static inline void *anonymous(int protection) { return mmap(NULL, 4096, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }

// Writes a function that returns `value`, whose length and instructions depend on it.
static inline void generate(unsigned char *code, int value) {
    memset(code, 0x90, value % 4);
    code += value % 4;
    code[0] = 0xb8;
    memcpy(code + 1, &value, 4);
    code[5] = 0xc3;
    __asm__ volatile("" : : "r"(code) : "memory");
}

static inline int run(void *code) { return ((int (*)(void))code)(); }
