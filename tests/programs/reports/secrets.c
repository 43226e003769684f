// Functions of a secret. Each safe_ one takes constant time. Each branch_ one leaks through its path, and each index_
// one through an address. Each bank_ one leaks only within a cache line.
//
// Every call has other buffers and another depth of the stack. The secret in the Nth buffer is N, and the buffers are
// one byte apart, so a table's index moves exactly as far as the buffer does.
#include <alloca.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define TESTED __attribute__((noipa))
enum { CALLS = 6, LENGTH = 8, LINE = 64 };
typedef unsigned char byte;

struct job {
  const byte *secret;
  byte *result;
};

static _Alignas(LINE) volatile byte table[256 * LINE];
static volatile byte *heap_table;
static __thread volatile byte own_table[256];

TESTED int safe_sum(const byte *secret, byte *result) {
  int sum = 0;
  for (int i = 0; i < LENGTH; i++) sum += result[i] = secret[i];
  return sum;
}

TESTED int safe_scan(const byte *secret, byte *result) {
  byte found = 0;
  for (unsigned i = 0; i < 32; i++) found |= table[i] & (((i ^ *secret) - 1) >> 8);
  return *result = found;
}

TESTED int run_job(const struct job *job) { return safe_sum(job->secret, job->result); }

TESTED int safe_through_struct(const byte *secret, byte *result) {
  volatile struct job job;
  job.secret = secret;
  job.result = result;
  return run_job((const struct job *)&job);
}

TESTED int safe_aligned_frame(const byte *secret, byte *result) {
  _Alignas(LINE) byte copy[LENGTH];
  return safe_sum(secret, copy) + safe_sum(copy, result);
}

// It aligns its frame as the code of NaCl does.
__asm__(
    ".pushsection .text; .type safe_aligned_by_hand, @function; safe_aligned_by_hand:"
    "mov %rsp, %r11; and $31, %r11; add $192, %r11; sub %r11, %rsp; mov %r11, 8(%rsp); movzbl (%rdi), %eax;"
    "mov %eax, (%rsp); add 8(%rsp), %rsp; ret; .size safe_aligned_by_hand, . - safe_aligned_by_hand;"
    ".popsection");
int safe_aligned_by_hand(const byte *secret, byte *result);

TESTED int descend(const byte *secret, int depth) { return depth ? secret[depth] ^ descend(secret, depth - 1) : *secret; }

TESTED int safe_recursion(const byte *secret, byte *result) { return *result = descend(secret, 3); }

TESTED int branch_on_bit(const byte *secret, byte *result) {
  if (*secret & 4) *(volatile byte *)result = 1;  // The branch.
  return 0;
}

TESTED int branch_in_callee(const byte *secret, byte *result) { return branch_on_bit(secret, result) + 1; }

TESTED int branch_to_next_instruction(const byte *secret, byte *result) {
  __asm__ volatile("testb $1, %0; jnz 1f; 1:" : : "m"(*secret) : "cc");
  return *result;
}

TESTED int index_static(const byte *secret, byte *result) {
  return *result = table[*secret * LINE];  // The lookup.
}

TESTED int index_heap(const byte *secret, byte *result) { return *result = heap_table[*secret * LINE]; }

TESTED int index_stack(const byte *secret, byte *result) {
  volatile byte local[CALLS * LINE];
  return *result = local[*secret * LINE] = 1;
}

TESTED int index_chosen_pointer(const byte *secret, byte *result) {
  const volatile byte *chosen = table;
  __asm__("testb $1, %1; cmovnz %2, %0" : "+r"(chosen) : "m"(*secret), "r"(heap_table) : "cc");
  return *result = *chosen;
}

TESTED int index_stored_pointer(const byte *secret, byte *result) {
  const volatile byte *volatile row = heap_table + *secret * LINE;
  return *result = *row;
}

TESTED int index_left_for_next_call(const byte *secret, byte *result) {
  static const volatile byte *volatile row = table + LINE * LINE;
  *result = *row;
  row = table + *secret * LINE;
  return 0;
}

TESTED int index_rep(const byte *secret, byte *result) {
  size_t count = *secret + 1;
  volatile byte *target = table;
  __asm__ volatile("rep stosb" : "+D"(target), "+c"(count) : "a"(0) : "memory");
  return *result;
}

TESTED int bank_static(const byte *secret, byte *result) { return *result = table[*secret]; }

TESTED int bank_thread_local(const byte *secret, byte *result) { return *result = own_table[*secret & 1]; }

// In these the secret is a register, which looks like a pointer until it is used.
TESTED int bank_of_number(size_t secret) { return table[secret]; }

TESTED int bank_of_argument(const volatile byte *given, size_t secret) { return given[secret]; }

TESTED int at_depth(int depth, int (*tested)(const byte *, byte *), const byte *secret, byte *result) {
  volatile byte *padding = alloca(16 * depth + 1);
  return *padding = tested(secret, result);
}

int main(void) {
  int (*const all[])(const byte *, byte *) = {
      safe_sum, safe_scan, safe_through_struct, safe_aligned_frame, safe_aligned_by_hand, safe_recursion,
      branch_in_callee, branch_to_next_instruction,
      index_static, index_heap, index_stack, index_chosen_pointer, index_stored_pointer, index_rep,
      index_left_for_next_call, bank_static, bank_thread_local,
  };
  byte secrets[CALLS + LENGTH], *results = calloc(CALLS, LINE);
  heap_table = calloc(256, LINE);
  for (int i = 0; i < CALLS + LENGTH; i++) secrets[i] = i;
  for (int call = 0; call < CALLS; call++) {
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) at_depth(call, all[i], secrets + call, results + 24 * call);
    bank_of_number(call);
    bank_of_argument(table, call);
  }
}
