// Four threads answer numbers on a socket, each blocked in its own way. Two more compute, and start threads.
#include "../common.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/socket.h>

static void *nothing(void *unused) { return unused; }

static void *serve(void *way) {
    int poller = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
    for (long number;;) {
        if (way == (void *)0) CHECK(epoll_wait(poller, &event, 1, 1000) >= 0);
        if (way == (void *)1) CHECK(poll(&(struct pollfd){0, POLLIN}, 1, 1000) >= 0);
        if (way == (void *)2) CHECK(usleep(500) == 0);
        CHECK(read(0, &number, sizeof number) == sizeof number);
        if (number < 0) exit(0);
        number *= 2;
        CHECK(write(0, &number, sizeof number) == sizeof number);
    }
}

static void *compute(void *unused) {
    for (;; usleep(1000)) {
        for (volatile long up = 0, down = 0; up < 20000; up++, down--) CHECK(up + down == 0);
    }
    return unused;
}

int main(void) {
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    for (long way = 0; way < 4; way++) start(serve, (void *)way);
    start(compute, NULL);
    for (;; usleep(2000)) pthread_join(start(nothing, NULL), NULL);
}
