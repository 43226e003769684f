// Built twice, with another NAME and VALUE.
__attribute__((noipa)) static int NAME(void) { return VALUE; }
int entry(void) { return NAME() + 1; }
