// many threads|processes|versions N: makes N of them, one after another.
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void *nothing(void *argument) { return argument; }

int main(int count, char **arguments) {
    if (count != 3) return 2;
    unsigned char *code = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int n = atoi(arguments[2]); n > 0; n--) {
        if (!strcmp(arguments[1], "threads")) {
            pthread_t thread;
            if (pthread_create(&thread, 0, nothing, 0) || pthread_join(thread, 0)) return 1;
        } else if (!strcmp(arguments[1], "processes")) {
            if (fork() == 0) _exit(0);
            if (wait(0) < 0) return 1;
        } else {
            code[0] = 0xb8; // mov eax, n
            memcpy(code + 1, &n, 4);
            code[5] = 0xc3; // ret
            if (((int (*)(void))code)() != n) return 1;
        }
    }
}
