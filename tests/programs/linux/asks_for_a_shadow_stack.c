// Prints the error of asking for a shadow stack. It could not return from the function in which it got one.
#include "../common.h"

int main(void) {
    const long enable = 0x5001, shadow_stack = 1;
    long result;
    __asm__ volatile("syscall" : "=a"(result) : "a"(SYS_arch_prctl), "D"(enable), "S"(shadow_stack) : "rcx", "r11");
    dprintf(1, "%s\n", result ? strerrorname_np(-result) : "enabled");
    _exit(0);
}
