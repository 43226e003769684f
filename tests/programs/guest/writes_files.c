// Writes files in the current folder in the ways that a cache of a shared folder can get wrong.
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int append_three_times(const char *name, int access) {
    int file = open(name, access | O_CREAT | O_APPEND, 0644);
    for (const char *letter = "abc"; *letter; letter++) {
        if (write(file, letter, 1) != 1 || fsync(file) != 0) {
            return 0;
        }
    }
    return close(file) == 0;
}

static int write_through_memory(const char *name) {
    int file = open(name, O_RDWR | O_CREAT, 0644);
    if (write(file, "a--", 3) != 3) {
        return 0;
    }
    char *content = mmap(0, 3, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (content == MAP_FAILED) {
        return 0;
    }
    memcpy(content + 1, "bc", 2);
    return munmap(content, 3) == 0 && close(file) == 0;
}

int main(void) {
    return !(append_three_times("write-only", O_WRONLY) && append_three_times("read-write", O_RDWR) &&
             write_through_memory("mapped"));
}
