// With an argument, puts uprobes on its own code and runs itself again. Without one, it runs that code.
#include "../common.h"

#include <linux/perf_event.h>

extern char __executable_start, at_jump[], at_call[], at_push[], at_load[], at_branch[], at_long_nop[];
volatile long sink;

// The kernel emulates some probed instructions, and steps a copy of the others.
long probed(void);
__asm__(".globl probed; .type probed, @function\n"
        "probed: at_push: push %rbx\n"
        "at_load: mov sink(%rip), %rax\n"
        "    test $1, %al\n"
        "at_branch: jz at_call\n"
        "at_jump: jmp at_call\n"
        "    ud2\n"
        "at_call: call count\n"
        "    .balign 8\n"
        "at_long_nop: .byte 0x0f, 0x1f, 0x44, 0, 0\n"
        "    pop %rbx\n"
        "    ret\n"
        ".size probed, . - probed\n"
        "count: incq sink(%rip); ret");

static int probe(char *address, int is_return_probe) {
    struct perf_event_attr attributes = {.size = sizeof attributes, .config = is_return_probe};
    FILE *type = fopen("/sys/bus/event_source/devices/uprobe/type", "r");
    if (!type || fscanf(type, "%u", &attributes.type) != 1) exit(77);
    attributes.config1 = (long)"/proc/self/exe";
    attributes.config2 = address - &__executable_start;
    int descriptor = syscall(SYS_perf_event_open, &attributes, 0, -1, -1, 0);
    if (descriptor < 0) exit(77);
    return descriptor;
}

NOINLINE void all_calls(void) {
    sigset_t trap = {0};
    sigaddset(&trap, SIGTRAP);
    for (int call = 0; call < 10; call++) {
        if (call == 6) sigprocmask(SIG_BLOCK, &trap, NULL);
        probed();
    }
    sigprocmask(SIG_BLOCK, NULL, &trap);
    CHECK(sink == 10 && sigismember(&trap, SIGTRAP));
}

int main(int count, char **arguments) {
    const int entry_probe = 100;
    if (count > 1) {
        if (strcmp(arguments[1], "none")) {
            dup2(probe(at_push, 0), entry_probe);
            char *others[] = {at_load, at_branch, at_jump, at_call, at_long_nop};
            for (int index = 0; index < 5; index++) probe(others[index], 0);
        }
        if (!strcmp(arguments[1], "return")) probe(at_push, 1);
        execl(arguments[0], arguments[0], NULL);
    }
    all_calls();
    long hits = 0;
    CHECK(read(entry_probe, &hits, sizeof hits) == sizeof hits || errno == EBADF);
    printf("%ld hits\n", hits);
}
