// Each phase makes a syscall of its own. With a library as its argument, it calls that in the middle.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace app {
__attribute__((noipa)) void before() { getuid(); }
__attribute__((noipa)) void during(int) { getppid(); }
__attribute__((noipa)) void after() { getgid(); }
}

int main(int count, char **arguments) {
    app::before();
    if (count > 1) reinterpret_cast<int (*)()>(dlsym(dlopen(arguments[1], RTLD_NOW), "entry"))();
    app::during(0);
    app::after();
    char line[256];
    for (FILE *status = std::fopen("/proc/self/status", "r"); std::fgets(line, sizeof line, status);) {
        if (std::strstr(line, "TracerPid")) std::fputs(line, stdout);
    }
    return 9;
}
