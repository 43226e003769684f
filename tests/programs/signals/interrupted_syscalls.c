// One read is restarted once and one fails; an ignored signal disturbs nothing; a temporary mask works.
#include "../common.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

static int ends[2], listener;

static void feed(int signal, siginfo_t *info, void *context) { CHECK(write(ends[1], "x", 1) == 1); }

// Sends the signal once this process sleeps in its syscall.
static pid_t send_later(int signal) {
    char path[32], state[128] = "";
    pid_t parent = getpid(), child = fork();
    if (child) return child;
    for (int sleeps = 0; sleeps < 3; usleep(20000)) {
        sprintf(path, "/proc/%d/stat", parent);
        int file = open(path, O_RDONLY);
        sleeps = read(file, state, 127) > 0 && strstr(state, ") S ") ? sleeps + 1 : 0;
        close(file);
    }
    kill(parent, signal);
    usleep(50000);
    if (signal == SIGWINCH) feed(0, NULL, NULL);
    if (signal == SIGURG) accept(listener, NULL, NULL);
    _exit(0);
}

int main(void) {
    char byte;
    sigset_t none, blocked;
    sigemptyset(&none);
    sigemptyset(&blocked), sigaddset(&blocked, SIGCHLD);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    CHECK(pipe(ends) == 0);

    handle(SIGUSR1, feed, SA_RESTART);
    pid_t child = send_later(SIGUSR1);
    CHECK(read(ends[0], &byte, 1) == 1 && status_of(child) == 0);

    handle(SIGUSR1, feed, 0);
    child = send_later(SIGUSR1);
    CHECK(read(ends[0], &byte, 1) == -1 && errno == EINTR && status_of(child) == 0);
    CHECK(read(ends[0], &byte, 1) == 1);

    struct epoll_event event = {EPOLLIN};
    int poller = epoll_create1(0);
    epoll_ctl(poller, EPOLL_CTL_ADD, ends[0], &event);
    child = send_later(SIGWINCH);
    CHECK(epoll_wait(poller, &event, 1, -1) == 1 && status_of(child) == 0);

    // A connection that has a timeout waits behind another.
    struct sockaddr_un address = {AF_UNIX};
    socklen_t length = sizeof address;
    int second = socket(AF_UNIX, SOCK_STREAM, 0);
    listener = socket(AF_UNIX, SOCK_STREAM, 0);
    CHECK(bind(listener, (void *)&address, sizeof(sa_family_t)) == 0 && listen(listener, 0) == 0);
    CHECK(getsockname(listener, (void *)&address, &length) == 0);
    CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, length) == 0);
    setsockopt(second, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){100}, sizeof(struct timeval));
    child = send_later(SIGURG);
    CHECK(connect(second, (void *)&address, length) == 0 && status_of(child) == 0);

    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    child = send_later(SIGUSR1);
    CHECK(sigsuspend(&none) == -1 && errno == EINTR && status_of(child) == 0);
    CHECK(sigprocmask(SIG_BLOCK, NULL, &blocked) == 0 && sigismember(&blocked, SIGUSR1));
}
