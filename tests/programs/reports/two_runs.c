// It uses each kind of memory that address randomisation moves. The first letter of its argument names one kind, in
// which the digit after it is an index. With `p` the digit chooses a path, with `l` where a string begins,
// and with `d` where two strings differ.
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noipa))
enum { PAGE = 4096 };

static volatile char global[4 * PAGE], sink;
static __thread volatile char own[64];
static int kind, digit, ready[2];

APART static int index_in(int wanted) { return digit & -(kind == wanted); }

APART void touch(volatile char *memory, int index) {
  memory[index] = 1;  // The access.
}

APART void decide(int way) {
  if (way) sink = 1;  // The branch.
}

APART void in_aligned_frame(void) {
  _Alignas(64) volatile char local[256];
  touch(local, 16 * index_in('a'));
}

// As malloc makes an arena, but without its branch on whether the mapping was aligned already.
static char *aligned_mapping(size_t size) {
  char *larger = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char *aligned = (char *)(((size_t)larger + size - 1) & -size);
  mprotect(aligned, size, PROT_READ | PROT_WRITE);
  return aligned;
}

static void *in_thread(void *outer) {
  char byte;
  read(ready[0], &byte, 1);
  touch(own, index_in('t'));
  touch(outer, 0);
  return (void *)syscall(SYS_exit, 0);
}

static void in_handler(int signal) {
  volatile char local[64];
  touch(local, signal);
}

int main(int count, char **arguments) {
  kind = arguments[count - 1][0];
  digit = arguments[count - 1][1] - '0';
  volatile char local[256];
  char text[600], copy[600];
  touch(global, PAGE * index_in('g'));
  touch(local, 16 * index_in('s'));
  touch(malloc(64), index_in('h'));
  touch(mmap(NULL, 4 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), PAGE * index_in('m'));
  touch(aligned_mapping(16 * PAGE), 0);
  in_aligned_frame();
  decide(index_in('p'));
  sink = strlen(&"a text that is not on the stack"[index_in('l')]);
  snprintf(text, sizeof text, "%500d", 1);
  sink = strcmp(strcpy(copy, text), text) + strlen(copy);
  int place = 300 + 8 * index_in('d');
  // Adding to every byte alike keeps the place of the difference out of this function's addresses.
  for (volatile int i = 0; i < 320; i++) copy[i] += i == place;
  sink = memcmp(copy, text, 500);

  signal(SIGUSR1, in_handler);
  raise(SIGUSR1);
  if (fork() == 0) {
    touch(global, index_in('c'));
    _exit(0);
  }
  wait(NULL);
  // Whether a join must wait is a race, so each thread ends by itself.
  pthread_t thread;
  pipe(ready);
  // Which thread binds a function is a race too.
  syscall(SYS_getpid);
  pthread_create(&thread, NULL, in_thread, (void *)local);
  write(ready[1], "", 1);
  syscall(SYS_exit, 0);
}
