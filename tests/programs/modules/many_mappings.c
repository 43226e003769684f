// Makes as many rounds of executable mappings as the argument says, and runs each: of anonymous memory, which is made
// executable afterwards, and of this program's own file. Inaccessible pages keep the kernel from joining them.
#include "../common.h"

extern char __executable_start[];
__asm__(".balign 4096; .globl mapped_again; .type mapped_again, @function\n"
        "mapped_again: mov $7, %eax; ret; .size mapped_again, . - mapped_again");
extern char mapped_again[];

int main(int count, char **arguments) {
    int file = open("/proc/self/exe", O_RDONLY);
    for (int round = 0; round < atoi(arguments[count - 1]); round++) {
        unsigned char *code = anonymous(PROT_READ | PROT_WRITE);
        generate(code, round);
        CHECK(mprotect(code, 4096, PROT_READ | PROT_EXEC) == 0 && run(code) == round);
        anonymous(PROT_NONE);
        CHECK(run(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, mapped_again - __executable_start)) == 7);
    }
}
