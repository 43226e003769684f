// Generated code turns alignment checks on, as the JVM does to tell CPUs apart. Only its own bad access may fault.
#include "../common.h"

__asm__(".data; begin: nop; pushf; orl $0x40000, (%rsp); popf; nop; call 1f; mov $39, %eax; syscall;"
        "bad: mov 1(%rsp), %eax; 1: ret; end: .text");
extern char begin[], bad[], end[];
static char *code;

static void on_fault(int signal, siginfo_t *info, void *context) {
    __asm__ volatile("add $-128, %rsp; pushf; andl $~0x40000, (%rsp); popf; sub $-128, %rsp");
    _exit(REGISTER(context, RIP) != (long)(code + (bad - begin)));
}

int main(void) {
    handle(SIGBUS, on_fault, 0);
    code = memcpy(anonymous(RWX), begin, end - begin);
    run(code);
    _exit(1);
}
