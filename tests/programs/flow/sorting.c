// Ordinary library code: the allocator, sorting through a function pointer, formatting, and the vDSO's neighbours.
#include "../common.h"

static int by_text(const void *a, const void *b) { return strcmp(*(char **)a, *(char **)b); }

int main(void) {
    char *words[40];
    for (int i = 0; i < 40; i++) CHECK(asprintf(&words[i], "%x", i * 7919 % 101) > 0);
    qsort(words, 40, sizeof *words, by_text);
    printf("%s %s %.3f\n", words[0], words[39], 22.0 / 7);
    CHECK(open("/no/such/file", O_RDONLY) < 0);
}
