// Stands in for a VMM: each getppid is a place where a test may splice a VM entry in.
#include <unistd.h>

// A guest whose code is the VMM's own. Nothing here calls it.
__asm__(".text\n"
        "guest_entry: mov $3, %ecx\n"
        "guest_loop:  dec %ecx\n"
        "guest_test:  jnz guest_loop\n"
        "guest_exit:  hlt\n");

int main(void) {
    for (int entry = 0; entry < 400; entry++)
        if (getppid() <= 0) return 1;
    return 0;
}
