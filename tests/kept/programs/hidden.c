// Does what the first release lost sight of without a word. It has no C library.
// Without arguments, and as an ordinary user, it starts a child that is not dumpable.
// With one, and as root, it runs itself again with two, and then calls a function that has a uprobe on it.
#include <linux/perf_event.h>
#include <linux/prctl.h>
#include <sys/syscall.h>

extern char __executable_start;

static long call(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8) : "rcx", "r11", "memory");
    return number;
}

__attribute__((noipa)) static int probed(int value) { return value + 1; }

static void add_uprobe(const char *file) {
    static struct perf_event_attr event = {.size = sizeof event};
    char digits[8] = {0};
    call(SYS_read, call(SYS_open, (long)"/sys/bus/event_source/devices/uprobe/type", 0, 0, 0), (long)digits, 7, 0);
    for (char *digit = digits; *digit >= '0'; digit++) event.type = 10 * event.type + *digit - '0';
    event.uprobe_path = (long)file;
    event.probe_offset = (char *)probed - &__executable_start;
    call(SYS_perf_event_open, (long)&event, 0, -1, -1);
}

__attribute__((used)) static void begin(long count, char **arguments) {
    if (count == 1) {
        call(SYS_prctl, PR_SET_DUMPABLE, 0, 0, 0);
        if (call(SYS_fork, 0, 0, 0, 0)) call(SYS_wait4, -1, 0, 0, 0);
    } else if (count == 2) {
        char *again[] = {arguments[0], "with", "probe", 0};
        add_uprobe(again[0]);
        call(SYS_execve, (long)again[0], (long)again, 0, 0);
    }
    call(SYS_exit_group, probed(-1), 0, 0, 0);
}

__attribute__((naked)) void _start(void) { __asm__("mov (%rsp), %rdi; lea 8(%rsp), %rsi; call begin"); }
