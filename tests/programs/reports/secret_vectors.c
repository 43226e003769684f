// AVX-512 code whose masks and indexes depend on a secret, named as in secrets.c.
#include <immintrin.h>

#define TESTED __attribute__((noipa, target("avx512f")))

static _Alignas(64) int table[1024];

TESTED int safe_idle_lanes(int secret) {
  __m512i indexes = _mm512_mask_set1_epi32(_mm512_setzero_si512(), 0xff00, 16 * secret);
  return _mm512_reduce_add_epi32(_mm512_mask_i32gather_epi32(indexes, 0x00ff, indexes, table, 4));
}

TESTED int safe_permutation(int secret) {
  return _mm512_reduce_add_epi32(_mm512_permutexvar_epi32(_mm512_set1_epi32(secret), _mm512_load_si512(table)));
}

TESTED int index_gather(int secret) {
  __m512i indexes = _mm512_maskz_set1_epi32(0x8000, 16 * secret);
  return _mm512_reduce_add_epi32(_mm512_i32gather_epi32(indexes, table, 4));
}

TESTED int bank_mask(int secret) {
  _mm512_mask_store_epi32(table, 1 << secret, _mm512_set1_epi32(1));
  return 0;
}

int main(int count, char **arguments) {
  table[count] = arguments[0][0];
  for (int secret = 0; secret < 4; secret++)
    safe_idle_lanes(secret), safe_permutation(secret), index_gather(secret), bank_mask(secret);
}
