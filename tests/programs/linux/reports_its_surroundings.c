// Prints what a program inherits.
#include "../common.h"

#include <sys/personality.h>
#include <sys/resource.h>

int main(int count, char **arguments) {
    sigset_t mask;
    sigprocmask(SIG_BLOCK, NULL, &mask);
    for (int i = 0; i < count; i++) puts(arguments[i]);
    for (char **variable = environ; *variable; variable++) puts(*variable);
    for (int number = 1; number < 65; number++) {
        struct sigaction action = {0};
        struct rlimit limit = {0};
        sigaction(number, NULL, &action), getrlimit(number - 1, &limit);
        printf("%p %d %ld %d\n", action.sa_handler, sigismember(&mask, number), limit.rlim_cur, fcntl(number - 1, F_GETFD));
    }
    printf("%x\n", personality(-1));
}
