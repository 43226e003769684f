// Writes twenty blocks of 4 KiB to the file that its argument names, and waits until they are on the disk.
#include <fcntl.h>
#include <unistd.h>

static char block[4096];

int main(int count, char **arguments) {
    int file = count == 2 ? open(arguments[1], O_WRONLY | O_CREAT | O_EXCL, 0600) : -1;
    for (int written = 0; written < 20; written++) {
        if (write(file, block, sizeof block) != sizeof block) {
            return 1;
        }
    }
    return fsync(file) != 0;
}
