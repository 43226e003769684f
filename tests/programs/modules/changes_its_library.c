// Calls into ./library.so, does to that file what the argument says, and calls into other pages of it.
// ./other.so is a build of the same length. It prints what the three calls return.
#include "../common.h"
#include <dlfcn.h>

static void *library;

static int call(const char *name) { return run(dlsym(library, name)); }

int main(int count, char **arguments) {
    CHECK(count == 2 && (library = dlopen("./library.so", RTLD_NOW)));
    void *second = dlsym(library, "second"), *across = dlsym(library, "across");
    int before = call("first");
    if (!strcmp(arguments[1], "delete")) {
        CHECK(unlink("library.so") == 0);
    } else if (!strcmp(arguments[1], "replace")) {
        CHECK(rename("other.so", "library.so") == 0);
    } else if (!strcmp(arguments[1], "rewrite")) {
        static char content[4 << 20];
        ssize_t length = read(open("other.so", O_RDONLY), content, sizeof content);
        CHECK(write(open("library.so", O_WRONLY), content, length) == length);
    } else if (!strcmp(arguments[1], "truncate")) {
        CHECK(truncate("library.so", 5 << 19) == 0);
    }
    int after = run(second);
    dprintf(1, "%d %d %d\n", before, after, run(across));
    // The loader would read the library's tables, which may be gone.
    _exit(0);
}
