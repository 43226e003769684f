// Calls getppid every 20 ms, as often as its argument says. With a second argument, it lets anybody trace it.
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

int main(int count, char **arguments) {
    if (count > 2) prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    int ticks = 0;
    for (; ticks < atoi(arguments[1]) && usleep(20000) == 0; ticks++) getppid();
    printf("%d ticks\n", ticks);
}
