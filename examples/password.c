// The guide's test for constant time: it tries wrong guesses at a password with three ways to compare them.
#include <stdio.h>
#include <string.h>

enum { LENGTH = 16 };
static unsigned char lower_case[256];

int check_early_exit(const unsigned char *secret, const unsigned char *guess) {
    for (int i = 0; i < LENGTH; i++)
        if (secret[i] != guess[i]) return 0;
    return 1;
}

int check_any_case(const unsigned char *secret, const unsigned char *guess) {
    int difference = 0;
    for (int i = 0; i < LENGTH; i++) difference |= lower_case[secret[i]] ^ lower_case[guess[i]];
    return difference == 0;
}

int check_every_byte(const unsigned char *secret, const unsigned char *guess) {
    int difference = 0;
    for (int i = 0; i < LENGTH; i++) difference |= secret[i] ^ guess[i];
    return difference == 0;
}

int main(void) {
    for (int letter = 0; letter < 256; letter++) lower_case[letter] = letter >= 'A' && letter <= 'Z' ? letter + 32 : letter;
    unsigned char guess[LENGTH + 1] = "correct horse 42", secret[LENGTH];
    int accepted = 0;
    for (int wrong = 0; wrong < LENGTH; wrong++) {
        memcpy(secret, guess, LENGTH);
        secret[wrong] ^= 0x40;
        accepted += check_early_exit(secret, guess) + check_any_case(secret, guess) + check_every_byte(secret, guess);
    }
    printf("%d accepted\n", accepted);
}
