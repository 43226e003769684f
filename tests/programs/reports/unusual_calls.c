// Calls that are hard to tell apart, or that must not count as evidence.
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TESTED __attribute__((noipa))

static volatile int table[64], sink;
static __thread volatile int own;

TESTED void binds_lazily(void) { sink = getppid(); }

TESTED void once(void) { sink = 1; }

static inline __attribute__((always_inline)) void only_inlined(int index) { sink = table[index]; }

static inline __attribute__((always_inline)) void partly_inlined(int index) { sink = table[index & 7]; }

// Signal 0 is none, so the same code runs with a handler and without.
static inline __attribute__((always_inline)) void send_to(long process, long signal) {
  long number = SYS_kill;
  __asm__ volatile("syscall" : "+a"(number) : "D"(process), "S"(signal) : "rcx", "r11", "memory");
}

TESTED void interrupted(int process, int signal) {
  send_to(process, signal);
  sink = 2;
}

TESTED void reentered(int process, int signal, int index) {
  send_to(process, signal);
  sink = table[index];
}

static void handle(int signal) {
  if (signal == SIGUSR2) reentered(getpid(), 0, 1);
}

TESTED void in_threads(int *result) { *result = errno + own++; }

TESTED void leaks_in_a_thread(int index) { sink = table[index]; }

static void *work(void *index) {
  int result;
  in_threads(&result);
  leaks_in_a_thread(index != NULL);
  return NULL;
}

// It is longer than a call that is kept in memory, and leaks only at its end.
TESTED void lengthy(volatile int *counter, int index) {
  for (int turn = 0; turn < 500000; turn++) ++*counter;
  sink = table[index];
}

TESTED void may_exit(int process, int signal) { send_to(process, signal), sink = 3; }

int main(int count, char **arguments) {
  errno = 0;
  signal(SIGUSR1, handle);
  signal(SIGUSR2, handle);
  void (*volatile out_of_line)(int) = partly_inlined;
  for (int call = 0; call < 3; call++) {
    binds_lazily();
    only_inlined(call);
    partly_inlined(call);
    out_of_line(0);
    interrupted(getpid(), call % 2 * SIGUSR1);
    reentered(getpid(), call % 2 * SIGUSR2, 0);
    pthread_t thread;
    pthread_create(&thread, NULL, work, call == 2 ? arguments : NULL);
    pthread_join(thread, NULL);
    volatile int counters[3];
    if (count == 1) lengthy(counters + call, call / 2);
    may_exit(getpid(), count > 1 && call == 2 ? SIGTERM : 0);
  }
  once();
}
