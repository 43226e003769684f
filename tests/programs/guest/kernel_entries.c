// Enters and leaves the kernel in every usual way: faults, a trap, blocking, interrupted and restarted syscalls,
// signal handlers, and exec.
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <ucontext.h>
#include <unistd.h>

static char *guarded;
static int ends[2];

static void on_fault(int signal) { mprotect(guarded, 4096, PROT_READ | PROT_WRITE); }
static void on_trap(int signal) {}

static void set_alarm(void) { setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 100000}, 0); }

// On a machine that stalls, an alarm can come before the syscall that it is to interrupt. Then another is set, and a
// byte in the file "early-alarms" tells the test of the extra signal.
static void on_alarm(int signal, siginfo_t *info, void *context) {
    greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    // `syscall` leaves its own end in RCX, and a restart moves RIP back to its start.
    int restarts = registers[REG_RCX] == registers[REG_RIP] + 2 && registers[REG_RAX] == 0;
    if (restarts || registers[REG_RAX] == -EINTR) {
        assert(write(ends[1], "x", 1) == 1);
    } else {
        assert(write(open("early-alarms", O_WRONLY | O_CREAT | O_APPEND, 0666), "x", 1) == 1);
        set_alarm();
    }
}

static void alarm_soon(int flags) {
    sigaction(SIGALRM, &(struct sigaction){.sa_sigaction = on_alarm, .sa_flags = SA_SIGINFO | flags}, 0);
    set_alarm();
}

int main(int count, char **arguments) {
    if (count > 1) return 0;
    char *fresh = mmap(0, 8 << 12, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(fresh, 1, 8 << 12);

    signal(SIGSEGV, on_fault);
    guarded = mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *(volatile char *)guarded = 1;
    signal(SIGTRAP, on_trap);
    __asm__ volatile("int3");

    char byte;
    assert(pipe(ends) == 0);
    alarm_soon(SA_RESTART);
    assert(read(ends[0], &byte, 1) == 1);
    alarm_soon(0);
    assert(sleep(60) > 0);

    execl(arguments[0], arguments[0], "again", (char *)0);
    return 1;
}
