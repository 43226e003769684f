// Dies of a bad pointer, which gets there in the way that its argument names.
// A comment such as `culprit: field` marks the line that a test expects.
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

struct node {
    struct node *next;
    long value;
};

struct widget {
    char label[16];
    void (*draw)(void);
};

struct node last, *head = &last;
long slot_number, slots[4];
int ends[2];

KEPT void draw(void) {}

// Saves and restores the callers' registers many times.
KEPT void keep_busy(void) {
    for (int turn = 0; turn < 200; turn++) free(strdup("busy"));
}

KEPT long value_of(struct node *node) { return node->value; }

// The pointer waits across a call, in a register or on the stack, and is then passed on.
KEPT long second_value(struct node *node) {
    struct node *next = node->next;
    keep_busy();
    return value_of(next) + 1;
}

KEPT void set_label(struct widget *widget, const char *text) {
    strcpy((char *)widget, text); // culprit: overflow
}

KEPT void unlink_next(struct node *node) {
    node->next = NULL; // culprit: field
}

KEPT void *clear_head(void *unused) {
    head = NULL; // culprit: thread
    return unused;
}

KEPT void fill(char *buffer, int count) {
    for (volatile char *at = buffer; count--;) *at++ = 'A'; // culprit: return
}

KEPT void smash_own_frame(void) { fill((char *)__builtin_frame_address(0) + 8, 8), draw(); }

KEPT struct node *find_nothing(void) { return NULL; } // culprit: constant

KEPT long read_slot(long **table) { return (*table)[slot_number]; }

KEPT void give_up(int number) { signal(number, SIG_DFL); }

KEPT long run(const char *way, const char *long_text) {
    struct node *node = malloc(sizeof *node);
    node->next = &last;
    pthread_t thread;
    if (pipe(ends) || write(ends[1], "AAAAAAAA", 8) != 8) abort();

    if (!strcmp(way, "overflow")) {
        struct widget *widget = malloc(64);
        widget->draw = draw;
        set_label(widget, long_text);
        keep_busy();
        widget->draw();
    }
    if (!strcmp(way, "handled")) signal(SIGSEGV, give_up), unlink_next(node);
    if (!strcmp(way, "field")) unlink_next(node);
    // `free` links the block into a list by a scrambled pointer in its first bytes.
    if (!strcmp(way, "freed")) free(node); // culprit: freed
    if (!strcmp(way, "read") && read(ends[0], node, 64) != 8) abort(); // culprit: read
    if (!strcmp(way, "readv") && readv(ends[0], &(struct iovec){node, 8}, 1) != 8) abort();
    if (!strcmp(way, "return")) smash_own_frame();
    if (!strcmp(way, "constant")) return value_of(find_nothing());
    if (!strcmp(way, "index")) {
        slot_number = 1L << 40; // culprit: index
        return read_slot(&(long *){slots});
    }
    if (!strcmp(way, "thread")) {
        pthread_create(&thread, NULL, clear_head, NULL);
        pthread_join(thread, NULL);
        getppid(); // A clock reading, after the thread's last.
        return value_of(head);
    }
    if (!strcmp(way, "fork")) {
        unlink_next(node);
        if (fork()) return wait(NULL);
    }
    if (!strcmp(way, "shared")) {
        node = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        node->next = &last;
        if (!fork()) unlink_next(node), _exit(0);
        wait(NULL);
    }
    if (!strcmp(way, "runaway")) __asm__ volatile("rep stosb" : : "D"(slots), "c"(1L << 40) : "memory");
    if (!strcmp(way, "unmapped")) {
        node->next = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        munmap(node->next, 4096); // culprit: unmapped
    }
    return second_value(node);
}

int main(int argc, char **argv) { return run(argv[1], argv[argc - 1]); }
