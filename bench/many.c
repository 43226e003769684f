// many KIND N: makes N things of one kind, one after another. The kinds are at the end.
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define CALLS_A_BATCH 100000

static void require(int holds) {
    if (!holds) exit(1);
}

static unsigned char *new_pages(size_t count, int protection) {
    void *pages = mmap(0, count * PAGE, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED);
    return pages;
}

static void write_function_that_returns(unsigned char *code, int result) {
    code[0] = 0xb8; // mov eax, result
    memcpy(code + 1, &result, 4);
    code[5] = 0xc3; // ret
}

static void *nothing(void *argument) { return argument; }

static void threads(int count) {
    for (; count > 0; count--) {
        pthread_t thread;
        require(!pthread_create(&thread, 0, nothing, 0) && !pthread_join(thread, 0));
    }
}

static void processes(int count) {
    for (; count > 0; count--) {
        if (fork() == 0) _exit(0);
        require(wait(0) > 0);
    }
}

// Versions of the code at one address.
static void versions(int count) {
    unsigned char *code = new_pages(1, PROT_READ | PROT_WRITE | PROT_EXEC);
    for (; count > 0; count--) {
        write_function_that_returns(code, count);
        require(((int (*)(void))code)() == count);
    }
}

// Libraries that all stay loaded.
static void libraries(int count) {
    for (; count > 0; count--) {
        char path[40];
        snprintf(path, sizeof path, "libraries/%d.so", count);
        void *library = dlopen(path, RTLD_NOW);
        require(library != 0);
        int (*successor)(int) = dlsym(library, "successor");
        require(successor(count) == count + 1);
    }
}

// Pages of generated code, which a child then inherits. A guard page after each keeps Linux from merging the mappings.
static void pages(int count) {
    for (; count > 0; count--) {
        unsigned char *code = new_pages(2, PROT_NONE);
        require(!mprotect(code, PAGE, PROT_READ | PROT_WRITE));
        write_function_that_returns(code, count);
        require(!mprotect(code, PAGE, PROT_READ | PROT_EXEC));
        require(((int (*)(void))code)() == count);
    }
    processes(1);
}

// Frames of one recursion, with a syscall in each.
__attribute__((noinline)) static void frames(int count) {
    require(getppid() >= 0);
    if (count > 1) frames(count - 1);
    __asm__ volatile(""); // Keeps the call from becoming a jump.
}

static volatile unsigned ticks;

__attribute__((noinline)) static void tick(void) { ticks++; }

__attribute__((noinline)) static void batch(void) {
    for (int call = 0; call < CALLS_A_BATCH; call++) tick();
}

// Short calls, with no syscall between them.
static void calls(int count) {
    for (; count > 0; count -= CALLS_A_BATCH) batch();
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*make)(int);
    } kinds[] = {
        {"threads", threads}, {"processes", processes}, {"versions", versions}, {"libraries", libraries},
        {"pages", pages},     {"frames", frames},       {"calls", calls},
    };
    for (size_t kind = 0; count == 3 && kind < sizeof kinds / sizeof *kinds; kind++) {
        if (!strcmp(arguments[1], kinds[kind].name)) {
            kinds[kind].make(atoi(arguments[2]));
            return 0;
        }
    }
    return 2;
}
