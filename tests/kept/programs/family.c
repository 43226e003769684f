// Threads, processes, an exec, signals and code that changes, without a C library.
// With one argument it is the program that its child becomes. With two it calls `round_trip` a few times.
#include <linux/sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>

static inline __attribute__((always_inline)) long call(long number, long a, long b, long c, long d) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = -1, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9) : "rcx", "r11", "memory");
    return number;
}

static inline __attribute__((always_inline)) int square(int value) { return value * value; }

__attribute__((noipa)) int sum_of_squares(int count) {
    int sum = 0;
    for (int value = 0; value < count; value++)
        if (value % 3) sum += square(value);
    return sum;
}
int another_name(int) __attribute__((alias("sum_of_squares")));

__attribute__((noipa)) int patched(void) { return 1; }
__attribute__((noipa)) int never_called(void) { return 2; }

__attribute__((noipa)) void round_trip(int count) {
    int (*volatile function)(void) = patched;
    for (int turn = 0; turn < count; turn++) function();
}

static void on_signal(void) { sum_of_squares(2); }
__attribute__((naked)) static void restorer(void) { __asm__("mov $15, %eax; syscall"); }

static volatile int worker_id;
static char worker_stack[4096] __attribute__((aligned(16)));

__attribute__((used)) static void worker(void) {
    call(SYS_prctl, 15, (long)"worker", 0, 0);
    sum_of_squares(5);
    call(SYS_exit, 0, 0, 0, 0);
}

static void run_a_thread(void) {
    long result = SYS_clone;
    long flags = CLONE_VM | CLONE_SIGHAND | CLONE_THREAD | CLONE_PARENT_SETTID | CLONE_CHILD_CLEARTID;
    register long child_id __asm__("r10") = (long)&worker_id;
    __asm__ volatile("syscall; test %%eax, %%eax; jnz 1f; call worker; 1:"
                     : "+a"(result)
                     : "D"(flags), "S"(worker_stack + sizeof worker_stack), "d"(&worker_id), "r"(child_id)
                     : "rcx", "r11", "memory");
    for (int id; (id = worker_id);) call(SYS_futex, (long)&worker_id, 0, id, 0);
}

static void change_code(void) {
    int all = PROT_READ | PROT_WRITE | PROT_EXEC;
    volatile unsigned char *page = (void *)call(SYS_mmap, 0x10000000, 4096, all, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
    page[0] = 0x90, page[1] = 0xc3;
    ((void (*)(void))page)();
    page[0] = 0xfc;
    ((void (*)(void))page)();
    patched();
    call(SYS_mprotect, (long)patched & -4096, 4096, all, 0);
    ((volatile char *)patched)[1] = 7;
    patched();
}

__attribute__((used)) static void begin(long count, char **arguments) {
    if (count == 3)
        for (int turn = 0; turn < 3; turn++) round_trip(12000);
    if (count > 1) call(SYS_exit_group, sum_of_squares(1), 0, 0, 0);

    long action[4] = {(long)on_signal, 0x04000000, (long)restorer}, getpid_of_i386 = 20;
    call(SYS_rt_sigaction, 10, (long)action, 0, 8);
    __asm__ volatile("int $0x80" : "+a"(getpid_of_i386));
    call(SYS_kill, getpid_of_i386, 10, 0, 0);
    run_a_thread();
    change_code();
    char *again[] = {arguments[0], "again", 0};
    if (!call(SYS_fork, 0, 0, 0, 0)) call(SYS_execve, (long)again[0], (long)again, 0, 0);
    call(SYS_wait4, -1, 0, 0, 0);
    if (!call(SYS_fork, 0, 0, 0, 0)) *(volatile int *)8 = 0;
    call(SYS_wait4, -1, 0, 0, 0);
    call(SYS_exit_group, 0, 0, 0, 0);
}

__attribute__((naked)) void _start(void) { __asm__("mov (%rsp), %rdi; lea 8(%rsp), %rsi; call begin"); }
