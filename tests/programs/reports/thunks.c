// Indirect calls, an indirect tail call and returns, beside small functions that only look like thunks.
#define KEEP __attribute__((noipa))

static volatile int counter;

KEEP void empty(void) {}
KEEP void leaf(void) { counter++; }

KEEP void forward(void (*function)(void)) {
    // With nothing but an inline retpoline, this would be a thunk in every byte.
#ifdef INLINE_THUNKS
    counter++;
#endif
    function();
}

KEEP void repeat(void (*function)(void)) {
    for (int turn = 0; turn < 10; turn++) {
        function();
        empty();
        forward(function);
    }
    counter++;
}

int main(void) {
    repeat(leaf);
    return 0;
}
