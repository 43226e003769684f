// Its first thread ends early. Another one then opens a window, runs code that can only be executed, and closes it.
#include "../common.h"

static pthread_t first;
static volatile int sink;

NOINLINE void begin(void) { sink = 1; }
NOINLINE void end(void) { sink = 2; }

static void *second(void *unused) {
    CHECK(pthread_join(first, NULL) == 0);
    unsigned char *code = anonymous(PROT_READ | PROT_WRITE);
    generate(code, 3);
    CHECK(mprotect(code, 4096, PROT_EXEC) == 0);
    begin();
    CHECK(run(code) == 3);
    end();
    begin();
    puts("finished");
    exit(0);
}

int main(void) {
    first = pthread_self();
    start(second, NULL);
    syscall(SYS_exit, 0);
}
