// Ordinary library code: the allocator, sorting through a function pointer, formatting, and the vDSO's neighbours.
#include "../common.h"

static int by_text(const void *a, const void *b) { return strcmp(*(char **)a, *(char **)b); }

// Each word takes thousands of instructions, and the `step` engine stops at every one.
#define WORDS 10

int main(void) {
    char *words[WORDS];
    for (int i = 0; i < WORDS; i++) CHECK(asprintf(&words[i], "%x", i * 7919 % 101) > 0);
    qsort(words, WORDS, sizeof *words, by_text);
    printf("%s %s %.3f\n", words[0], words[WORDS - 1], 22.0 / 7);
    CHECK(open("/no/such/file", O_RDONLY) < 0);
}
