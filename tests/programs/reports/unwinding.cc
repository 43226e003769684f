// Leaves functions in every way but a plain return, many times, and after each way makes a syscall from `probe`.
#include <csetjmp>
#include <csignal>
#include <cstdlib>
#include <ucontext.h>
#include <unistd.h>

#define APART extern "C" __attribute__((noipa))
// Keeps the call before it from becoming a jump.
#define STAY() asm volatile("")

constexpr int ROUNDS = 10000;

APART void probe() { getppid(); STAY(); }

static jmp_buf landing;
APART void jump_from(int depth) {
    if (depth == 0) longjmp(landing, 1);
    if (depth > 0) jump_from(depth - 1);
    STAY();
}
APART void with_longjmp() {
    for (volatile int i = 0; i < ROUNDS; i = i + 1)
        if (!setjmp(landing)) jump_from(3);
    probe(); STAY();
}

struct Cleanup { ~Cleanup() { STAY(); } };
APART void throw_from(int depth) {
    Cleanup cleanup;
    if (depth == 0) throw 1;
    if (depth > 0) throw_from(depth - 1);
}
APART void with_throw() {
    for (int i = 0; i < ROUNDS; i++)
        try { throw_from(1); } catch (int) {}
    probe(); STAY();
}

static ucontext_t outer, inner;
APART void yield(ucontext_t *from, ucontext_t *to) { swapcontext(from, to); STAY(); }
APART void coroutine() {
    for (int i = 0; i < ROUNDS; i++) yield(&inner, &outer);
    probe(); STAY();
}
APART void with_swapcontext() {
    static char stack[1 << 16];
    getcontext(&inner);
    inner.uc_stack = {stack, 0, sizeof stack};
    inner.uc_link = &outer;
    makecontext(&inner, coroutine, 0);
    for (int i = 0; i <= ROUNDS; i++) yield(&outer, &inner);
    probe(); STAY();
}

APART void pong(int left);
APART void ping(int left) { if (left) return pong(left - 1); probe(); STAY(); }
APART void pong(int left) { ping(left); }
APART void with_tail_calls() { ping(ROUNDS); probe(); STAY(); }

static sigjmp_buf out_of_handler;
static volatile int signals;
APART void handler(int) {
    signals = signals + 1;
    if (signals % 2) siglongjmp(out_of_handler, 1);
}
APART void with_signals() {
    signal(SIGUSR1, handler);
    sigsetjmp(out_of_handler, 1);
    while (signals < 100) raise(SIGUSR1);
    probe(); STAY();
}

APART void with_pointers(void (*function)(int)) {
    for (int i = 0; i < ROUNDS; i++) function(1 - 2 * (i > 0));
    probe(); STAY();
}
APART void pointed_at(int first) { if (first > 0) probe(); STAY(); }

int main() {
    with_longjmp();
    with_throw();
    with_swapcontext();
    with_tail_calls();
    with_signals();
    with_pointers(pointed_at);
    probe();
    return 0;
}
