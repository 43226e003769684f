// Two coroutines take turns.
#include "../common.h"

static ucontext_t caller, coroutine;
static char stack[65536];

static void count(void) {
    for (int n = 0; n < 5; n++) putchar('0' + n), swapcontext(&coroutine, &caller);
}

int main(void) {
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){stack, 0, sizeof stack};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, count, 0);
    for (int n = 0; n < 6; n++) swapcontext(&caller, &coroutine), putchar('.');
}
