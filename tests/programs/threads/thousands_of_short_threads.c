// Two thousand threads, a hundred at a time.
#include "../common.h"

static void *twice(void *value) { return (void *)(2 * (long)value); }

int main(void) {
    for (int batch = 0; batch < 20; batch++) {
        pthread_t threads[100];
        for (long i = 0; i < 100; i++) threads[i] = start(twice, (void *)i);
        for (long i = 0; i < 100; i++) {
            void *result;
            CHECK(pthread_join(threads[i], &result) == 0 && (long)result == 2 * i);
        }
    }
}
