// Runs a command while a PT event for a whole CPU exists, which excludes all events for single threads.
#include <assert.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int count, char **arguments) {
    struct perf_event_attr event = {.size = sizeof event, .disabled = 1};
    assert(fscanf(fopen("/sys/bus/event_source/devices/intel_pt/type", "r"), "%u", &event.type) == 1);
    assert(syscall(SYS_perf_event_open, &event, -1, 0, -1, 0) >= 0);
    execvp(arguments[1], arguments + 1);
    return 1;
}
