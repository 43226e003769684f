// A shared library with a static variable inside a function.
void count_in_library(void) {
    static volatile short calls;
    calls = 7;
}
