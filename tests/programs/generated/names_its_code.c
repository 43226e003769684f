// Names one function in a perf map and one in a jitdump file.
#include "../common.h"

int main(void) {
    unsigned char *code = anonymous(RWX);
    char path[32];
    generate(code, 0), generate(code + 16, 4);
    sprintf(path, "/tmp/perf-%d.map", getpid());
    dprintf(creat(path, 0600), "%lx 6 from the map\n", (long)code);
    printf("%s", path);

    struct { int magic, version, size, machine, pad, pid; long time, flags; } header = {0x4a695444, 1, 40, 62};
    struct { int kind, size; long time; int pid, tid; void *vma, *code; long length, index; char name[10], bytes[6]; }
        load = {0, sizeof load, 0, getpid(), getpid(), code + 16, code + 16, 6, 0, "from_dump"};
    memcpy(load.bytes, code + 16, 6);
    sprintf(path, "jit-%d.dump", getpid());
    int dump = open(path, O_RDWR | O_CREAT, 0600);
    CHECK(write(dump, &header, sizeof header) > 0 && write(dump, &load, sizeof load) > 0);
    CHECK(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, dump, 0) != MAP_FAILED);
    CHECK(run(code) == 0 && run(code + 16) == 4);
}
