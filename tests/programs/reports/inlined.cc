namespace shapes {
volatile int sink;

inline __attribute__((always_inline)) void store(int value) {
    sink = value;
}

__attribute__((noipa)) void draw(int sides) {
    store(sides);
}
}

int main() {
    shapes::draw(3);
    return 0;
}
