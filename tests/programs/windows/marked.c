// Two marked parts call getppid three times in all. The rest calls getuid.
#include "../common.h"

#include "../../../include/ptrec.h"

int main(void) {
    for (int part = 1; part <= 2; part++) {
        getuid();
        PTREC_START();
        for (int n = 0; n < part; n++) getppid();
        PTREC_STOP();
    }
    getuid();
}
