// `many libraries` loads copies of this.
int successor(int number) { return number + 1; }
