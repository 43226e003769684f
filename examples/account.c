// The guide's program for memory accesses. A name of 16 or more letters runs into the pointer behind it.
#include <stdio.h>
#include <string.h>

static struct {
    char name[16];
    int *balance;
    char notes[256];
} account;

static void open_account(void) {
    static int balance;
    account.balance = &balance;
}

static void rename_account(const char *name) { strcpy(account.name, name); }

static void deposit(int *balance, int amount) { *balance += amount; }

int main(int count, char **arguments) {
    open_account();
    rename_account(count > 1 ? arguments[1] : "nobody");
    puts("renamed");
    deposit(account.balance, 10);
}
