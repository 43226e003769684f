// Does one of the things that the software engines cannot follow, and then finishes.
#include "../common.h"

#include <sys/ptrace.h>

static void on_trap(int signal, siginfo_t *info, void *context) { REGISTER(context, EFL) &= ~0x100; }

int main(int count, char **arguments) {
    if (!strcmp(arguments[1], "ptrace")) {
        int status;
        pid_t child = fork();
        while (!child) pause();
        CHECK(ptrace(PTRACE_ATTACH, child, 0, 0) == 0 && waitpid(child, &status, 0) == child);
        kill(child, SIGKILL);
    } else if (!strcmp(arguments[1], "trap-flag")) {
        handle(SIGTRAP, on_trap, 0);
        __asm__ volatile("pushf; orq $0x100, (%rsp); popf; nop; nop");
    } else {
        pid_t child = fork();
        if (!child) execl(arguments[1], arguments[1], NULL), _exit(1);
        CHECK(status_of(child) == 0);
    }
    puts("finished");
}
