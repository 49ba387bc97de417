/* One OpenMP team does all of a step. Work is dealt out by thread number, never on demand, so
   that sums keep their order and a result depends on the thread count alone. */
#pragma once

#include <omp.h>

#include "simd.h"

typedef struct {
    count_t begin, end;
} span;

/* This thread's part of 0..total, cut at multiples of `grain`. */
INLINE span own_span(count_t total, count_t grain) {
    count_t grains = parts_of(total, grain);
    count_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    return (span){least(total, grains * thread / threads * grain),
                  least(total, grains * (thread + 1) / threads * grain)};
}

/* Denormal numbers, which tiny probabilities become, slow products many times over. */
#ifdef __x86_64__
INLINE unsigned flush_denormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
}
INLINE void restore_denormals(unsigned *before) { _mm_setcsr(*before); }
#define WITHOUT_DENORMALS \
    __attribute__((cleanup(restore_denormals))) unsigned float_mode = flush_denormals()
#else
#define WITHOUT_DENORMALS
#endif

enum { PLAIN = 111, TRANSPOSED = 112 }; /* as CBLAS numbers them */

/* c (m, n) = keep * c + a (m, k) . b (k, n), row-major, on the calling thread. keep is 0 or 1. */
void product(int a_form, int b_form, count_t m, count_t n, count_t k, const float *a,
             count_t a_stride, const float *b, count_t b_stride, float keep, float *c,
             count_t c_stride);

/* This thread's part of the same over dense matrices. It does not wait for the others. */
void team_product(int a_form, int b_form, count_t m, count_t n, count_t k, const float *a,
                  const float *b, float keep, float *c);
