// The test gives this program and `victim` the name that its source has here.
#include <unistd.h>
#line 1 "=<b>,\";\n\033[2J\302\233\377"
__attribute__((noipa)) void victim(int crashes) {
    getppid();
    if (crashes) *(volatile int *)0 = 0;
}

__attribute__((noipa)) void outer(void) { victim(0); }

int main(void) {
    outer();
    victim(1);
}
