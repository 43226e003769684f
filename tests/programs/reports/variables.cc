// Touches variables of several kinds, in two threads and in a child that then runs this program again.
#include <pthread.h>
#include <string.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

extern "C" void count_in_library();

namespace shop {
volatile long orders;
volatile int total;
}
namespace bank {
volatile int total;
}
thread_local volatile int own;
char buffer[64];

KEPT void order() {
    shop::orders = shop::orders + 1; // the order
}

KEPT void *work(void *unused) {
    order(); // the call
    return unused;
}

KEPT void use_buffer() {
    int ends[2];
    iovec part = {buffer + 32, 2};
    if (pipe(ends) || write(ends[1], "0123456789", 10) != 10 || readv(ends[0], &part, 1) != 2) _exit(1);
    if (read(ends[0], buffer + 4, 60) != 8) _exit(1); // the read
    if (read(-1, buffer, 64) != -1) _exit(1);
}

int main(int argc, char **argv) {
    shop::total = bank::total = own = 1;
    order();
    count_in_library();
    if (argc > 1) return 0;
    use_buffer();
    pthread_t thread;
    pthread_create(&thread, nullptr, work, nullptr);
    pthread_join(thread, nullptr);
    if (fork() == 0) {
        order();
        execl(argv[0], argv[0], "again", nullptr);
    }
    wait(nullptr);
}
