// Changes the kernel's code while it runs through that code: a tracepoint, a BPF program, and a seccomp filter.
#include <assert.h>
#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sockets[2];

// Allocates in the kernel, and passes the receiving socket's filter.
static void exchange(void) {
    char byte = 0;
    usleep(20000);
    assert(write(sockets[0], &byte, 1) == 1 && read(sockets[1], &byte, 1) == 1);
    usleep(20000);
}

static void switch_tracepoint(const char *state) {
    int file = open("/sys/kernel/tracing/events/kmem/kmem_cache_alloc/enable", O_WRONLY);
    assert(write(file, state, 1) == 1);
    close(file);
}

int main(void) {
    assert(socketpair(AF_UNIX, SOCK_DGRAM, 0, sockets) == 0);
    exchange();
    switch_tracepoint("1");
    exchange();
    switch_tracepoint("0");
    exchange();

    struct bpf_insn accept[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = 4096}, {.code = BPF_JMP | BPF_EXIT}};
    union bpf_attr load = {
        .prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
        .insn_cnt = 2,
        .insns = (long)accept,
        .license = (long)"",
        .prog_name = "accept_all",
    };
    int program = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    assert(setsockopt(sockets[1], SOL_SOCKET, SO_ATTACH_BPF, &program, sizeof program) == 0);
    exchange();

    // A filter that looks at an argument has to run for every syscall.
    struct sock_filter allow[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, __builtin_offsetof(struct seccomp_data, args)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 123456, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    assert(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, allow}) == 0);
    assert(syscall(SYS_getppid, 123456) == -1);
    exchange();
}
