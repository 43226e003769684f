// Functions whose names mean something to a browser, a spreadsheet or a terminal. The tests rename them.
#include <stdlib.h>

#define SPIN(name, turns) \
    __attribute__((noipa)) void name(void) { for (volatile int i = 0; i < turns; i++) {} }

SPIN(markup, 300000)
SPIN(formula, 200000)
SPIN(escape, 100000)

__attribute__((noipa)) void branch(void) { formula(); escape(); }

int main(void) {
    markup();
    branch();
    return 0;
}
