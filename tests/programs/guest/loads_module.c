// Loads the first of these kernel modules that exists. Not every machine has insmod.
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { IS_COMPRESSED = 4 };

int main(int count, char **paths) {
    for (int index = 1; index < count; index++) {
        int module = open(paths[index], O_RDONLY);
        if (module >= 0) return syscall(SYS_finit_module, module, "", strstr(paths[index], ".ko.") ? IS_COMPRESSED : 0);
    }
    return 1;
}
