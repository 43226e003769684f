// Each library given is copied to one name, loaded at one address, called and unloaded.
#include "../common.h"

#include <dlfcn.h>
#include <sys/sendfile.h>

int main(int count, char **libraries) {
    void *first = NULL;
    for (int i = 1; i < count; i++) {
        int copy = creat("./plugin.so", 0700);
        CHECK(sendfile(copy, open(libraries[i], O_RDONLY), NULL, 1 << 20) > 0 && close(copy) == 0);
        void *library = dlopen("./plugin.so", RTLD_NOW), *entry = dlsym(library, "entry");
        CHECK(entry && entry == (first = first ?: entry));
        printf("%d\n", run(entry));
        dlclose(library);
    }
}
