// Code changes through another mapping of the same memory, and through write().
#include "../common.h"

int main(void) {
    int file = memfd_create("code", 0);
    CHECK(ftruncate(file, 4096) == 0);
    unsigned char *writable = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), bytes[16];
    void *shared = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    void *private = mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0);
    for (int round = 0; round < 12; round++) {
        generate(round % 2 ? writable : bytes, round);
        CHECK(round % 2 || pwrite(file, bytes, sizeof bytes, 0) > 0);
        CHECK(run(shared) == round && run(private) == round);
    }
}
