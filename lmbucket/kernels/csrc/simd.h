/* Vectors of floats, as wide as the instruction set that this file is compiled for.

   Everything has a form in the compiler's own vector extensions, so -DLANES=16 tests the logic of
   the widest build on any CPU. */
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* Its functions are exported, and the build hides all others. */
#pragma GCC visibility push(default)
#include "interface.h"
#pragma GCC visibility pop

#if defined(__AVX512F__)
#define LANES 16
#define NATIVE(name) _mm512_##name
#elif defined(__AVX2__) && !defined(LANES)
#define LANES 8
#define NATIVE(name) _mm256_##name
#elif !defined(LANES)
#define LANES 4
#endif

/* Whether the assembler knows AMX and the 256-bit VNNI, going by the compiler of its time. */
#if __GNUC__ >= 11 || __clang_major__ >= 12
#define RECENT_ASSEMBLER
#endif

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLLED
#define UNROLLED _Pragma("GCC unroll 16")
#endif

typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));

/* f(0), f(1), ... for each lane. */
#define FOUR_LANES(f, first) f(first), f(first + 1), f(first + 2), f(first + 3)
#if LANES == 16
#define MAP_LANES(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4), FOUR_LANES(f, 8), FOUR_LANES(f, 12)
#elif LANES == 8
#define MAP_LANES(f) FOUR_LANES(f, 0), FOUR_LANES(f, 4)
#else
#define MAP_LANES(f) FOUR_LANES(f, 0)
#endif
#define LANE_NUMBERS ((ivec){MAP_LANES()})

/* Lane n of the result is lane source(n) of a followed by b. */
#ifdef __clang__
#define SHUFFLE(a, b, source) __builtin_shufflevector(a, b, MAP_LANES(source))
#else
#define SHUFFLE(a, b, source) __builtin_shuffle(a, b, (ivec){MAP_LANES(source)})
#endif
#define EVEN_LANE(lane) (2 * (lane))
#define ODD_LANE(lane) (2 * (lane) + 1)

INLINE count_t min(count_t a, count_t b) { return a < b ? a : b; }
INLINE count_t max(count_t a, count_t b) { return a > b ? a : b; }
INLINE count_t ceil_div(count_t total, count_t size) { return (total + size - 1) / size; }
INLINE count_t round_up(count_t total, count_t size) { return ceil_div(total, size) * size; }

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec where(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE ivec first_lanes(count_t count) { return LANE_NUMBERS < (int32_t)min(count, LANES); }

INLINE vec load(const float *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { memcpy(to, &value, sizeof value); }

/* To aligned memory, around the cache, which saves reading it first. End with `store_fence`. */
#ifdef NATIVE
INLINE void store_streaming(float *to, vec value) { NATIVE(stream_ps)(to, value); }
INLINE void store_fence(void) { _mm_sfence(); }
#else
INLINE void store_streaming(float *to, vec value) { store(to, value); }
INLINE void store_fence(void) {}
#endif

#if defined(__AVX512F__)
INLINE __mmask16 lane_mask(count_t count) { return (1u << max(count, 0)) - 1; }
INLINE vec load_masked(const float *from, count_t count) {
    return _mm512_maskz_loadu_ps(lane_mask(count), from);
}
INLINE void store_masked(float *to, vec value, count_t count) {
    _mm512_mask_storeu_ps(to, lane_mask(count), value);
}
#elif defined(NATIVE)
INLINE vec load_masked(const float *from, count_t count) {
    return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
}
INLINE void store_masked(float *to, vec value, count_t count) {
    _mm256_maskstore_ps(to, (__m256i)first_lanes(count), value);
}
#else
INLINE vec load_masked(const float *from, count_t count) {
    vec value = {0};
    if (count > 0) memcpy(&value, from, count * sizeof(float));
    return value;
}
INLINE void store_masked(float *to, vec value, count_t count) {
    if (count > 0) memcpy(to, &value, count * sizeof(float));
}
#endif

/* For the end of a row: only the first `count` lanes touch memory, and the rest load as zeros. */
INLINE vec load_up_to(const float *from, count_t count) {
    return __builtin_expect(count >= LANES, 1) ? load(from) : load_masked(from, count);
}

INLINE void store_up_to(float *to, vec value, count_t count) {
    if (__builtin_expect(count >= LANES, 1))
        store(to, value);
    else
        store_masked(to, value, count);
}

INLINE void add_up_to(float *to, vec value, count_t count) {
    store_up_to(to, load_up_to(to, count) + value, count);
}

/* a * b + c. Left to itself, the compiler may round the product in one copy of an unrolled loop
   and not in the next. */
#ifdef NATIVE
INLINE vec vec_fma(vec a, vec b, vec c) { return NATIVE(fmadd_ps)(a, b, c); }
#else
INLINE vec vec_fma(vec a, vec b, vec c) { return a * b + c; }
#endif

/* Both give `b` if it is NaN, so that a diverged model is noticed. */
#ifdef NATIVE
INLINE vec vec_max(vec a, vec b) { return NATIVE(max_ps)(a, b); }
INLINE vec vec_min(vec a, vec b) { return NATIVE(min_ps)(a, b); }
INLINE vec vec_sqrt(vec a) { return NATIVE(sqrt_ps)(a); }
#else
INLINE vec vec_max(vec a, vec b) { return where(a > b, a, b); }
INLINE vec vec_min(vec a, vec b) { return where(a < b, a, b); }
INLINE vec vec_sqrt(vec a) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = __builtin_sqrtf(a[lane]);
    return a;
}
#endif

#define FROM_LOW_HALVES(lane) ((lane) / 2 + (lane) % 2 * LANES)
#define FROM_HIGH_HALVES(lane) (FROM_LOW_HALVES(lane) + LANES / 2)
INLINE vec interleave_low(vec a, vec b) { return SHUFFLE(a, b, FROM_LOW_HALVES); }
INLINE vec interleave_high(vec a, vec b) { return SHUFFLE(a, b, FROM_HIGH_HALVES); }

/* Whether no bit is set. */
INLINE int is_zero(vec value) {
    uint64_t words[LANES / 2], bits = 0;
    memcpy(words, &value, sizeof value);
    UNROLLED for (int word = 0; word < LANES / 2; word++) bits |= words[word];
    return !bits;
}

INLINE float lane_sum(vec value) {
    UNROLLED for (int lanes = LANES; lanes > 1; lanes /= 2)
        value = interleave_low(value, value) + interleave_high(value, value);
    return value[0];
}

INLINE float lane_max(vec value) {
    UNROLLED for (int lanes = LANES; lanes > 1; lanes /= 2)
        value = vec_max(interleave_low(value, value), interleave_high(value, value));
    return value[0];
}

/* A perfect shuffle of the rows, once for each bit of a lane's number, transposes the square. */
INLINE void transpose(vec rows[LANES]) {
    UNROLLED for (int lanes = LANES; lanes > 1; lanes /= 2) {
        vec interleaved[LANES];
        UNROLLED for (int row = 0; row < LANES / 2; row++) {
            interleaved[2 * row] = interleave_low(rows[row], rows[row + LANES / 2]);
            interleaved[2 * row + 1] = interleave_high(rows[row], rows[row + LANES / 2]);
        }
        UNROLLED for (int row = 0; row < LANES; row++) rows[row] = interleaved[row];
    }
}

/* e^x for x <= 87, as 2^n * e^r with |r| <= ln(2) / 2. Relative error is about 2e-7. */
INLINE vec vec_exp(vec x) {
    const float rounder = 12582912.0f + 127; /* adding it leaves n's exponent in the low bits */
    x = vec_max(splat(-87.0f), x);
    vec shifted = x * 1.44269504f + rounder;
    vec n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts */
    vec series = r * (1.0f / 720) + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return series * (vec)((uvec)shifted << 23);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + vec_exp(vec_min(splat(80.0f), -x))); }
INLINE vec vec_tanh(vec x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }
