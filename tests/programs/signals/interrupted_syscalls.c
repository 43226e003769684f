// One read is restarted once and one fails; an ignored signal disturbs nothing; a temporary mask works.
#include "../common.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>

static int ends[2], listener;

static void feed(int signal, siginfo_t *info, void *context) { CHECK(write(ends[1], "x", 1) == 1); }

static int file_holds(pid_t process, const char *name, const char *text) {
    char path[64], content[4096] = "";
    sprintf(path, "/proc/%d/%s", process, name);
    int file = open(path, O_RDONLY);
    int holds = read(file, content, sizeof content - 1) > 0 && strstr(content, text);
    close(file);
    return holds;
}

// A thread that waits for the translator sleeps too, but on a futex. The two files are not read at one moment, so
// they have to agree several times.
static void wait_until_blocked(pid_t process) {
    for (int times = 0; times < 3; usleep(5000))
        times = file_holds(process, "stat", ") S ") && !file_holds(process, "wchan", "futex") ? times + 1 : 0;
}

// Sends the signal once this process sleeps in its syscall.
static pid_t send_later(int signal) {
    pid_t parent = getpid(), child = fork();
    if (child) return child;
    wait_until_blocked(parent);
    kill(parent, signal);
    // The parent ignores these two, and must be back in its syscall before that may end.
    if (signal == SIGWINCH || signal == SIGURG) wait_until_blocked(parent);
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
