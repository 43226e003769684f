// Unwinding reads return addresses from the stack, which must be the program's own.
#include <cstdio>

struct Noisy {
    int depth;
    ~Noisy() { std::putchar('0' + depth); }
};

__attribute__((noipa)) static void descend(int depth) {
    Noisy noisy{depth};
    if (depth == 2) throw depth;
    descend(depth + 1);
}

int main() {
    try {
        descend(0);
    } catch (int depth) {
        return depth != 2;
    }
    return 1;
}
