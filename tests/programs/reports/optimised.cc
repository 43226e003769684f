// What optimisation does to lines: a cold part, inlined functions, lambdas, and branches that only an exception takes.
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

int never_called(int value) {
    return value * 7 + std::puts("never");
}

static inline int only_inlined(int value) {
    return value > 2 ? std::printf("%d\n", value) : 0;
}

int inlined_and_kept(int value) {
    return std::printf("%x\n", value) + 1;
}

__attribute__((noipa)) int checked(int value) {
    if (value > 1000)
        throw std::runtime_error("too large: " + std::to_string(value));
    return value + 1;
}

int main(int count, char **) {
    std::vector<std::string> words(count + 3, "word");
    int (*volatile unused)(int) = [](int value) { return value - 1; };
    int sum = only_inlined(count + 3) + inlined_and_kept(count);
    try {
        for (const std::string &word : words) sum += checked(word.size());
    } catch (const std::exception &error) {
        std::puts(error.what());
    }
    return sum == 0 ? unused(sum) : 0;
}
