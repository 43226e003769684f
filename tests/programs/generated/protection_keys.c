// Runs writable code that its protection key forbids reading. Keys never restrict running.
#include "../common.h"

static sigjmp_buf back;
static void on_fault(int signal, siginfo_t *info, void *context) { siglongjmp(back, info->si_code); }

int main(void) {
    unsigned char *code = anonymous(RWX);
    int key = pkey_alloc(0, 0);
    if (key < 0) return 77;
    CHECK(pkey_mprotect(code, 4096, RWX, key) == 0);
    handle(SIGSEGV, on_fault, 0);
    sigset_t all, usual;
    sigfillset(&all);
    // A fault of the translator's own would unblock SIGSEGV and reset its handler.
    sigprocmask(SIG_BLOCK, &all, &usual);
    for (int value = 0; value < 6; value++) {
        pkey_set(key, 0);
        generate(code, value);
        CHECK(run(code) == value);
        pkey_set(key, value % 2 ? PKEY_DISABLE_ACCESS : PKEY_DISABLE_WRITE);
        CHECK(run(code) == value);
    }
    sigprocmask(SIG_SETMASK, &usual, &all);
    CHECK(sigismember(&all, SIGSEGV));

    // A mapping keeps its key when it moves.
    code = mremap(code, 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, anonymous(PROT_NONE));
    CHECK(run(code) == 5);
    // The program's own read still faults.
    int fault = sigsetjmp(back, 1);
    CHECK(fault == SEGV_PKUERR || (*(volatile char *)code, 0));
}
