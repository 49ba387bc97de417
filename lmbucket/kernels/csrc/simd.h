/* Vectors of floats, as wide as the instruction set that this file is compiled for. */
#pragma once

#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#ifdef __AVX2__
#define LANES 8
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))

typedef int64_t count_t;
typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));

INLINE count_t least(count_t a, count_t b) { return a < b ? a : b; }
INLINE count_t parts_of(count_t total, count_t size) { return (total + size - 1) / size; }
INLINE vec splat(float value) { return value - (vec){0}; }

INLINE vec load(const float *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float *to, vec value) { memcpy(to, &value, sizeof value); }

/* The first `count` lanes from memory and the rest `fill`, for the end of a row. */
INLINE vec load_some(const float *from, count_t count, float fill) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane < count ? from[lane] : fill;
    return load(lanes);
}

INLINE void store_some(float *to, vec value, count_t count) {
    if (__builtin_expect(count >= LANES, 1))
        store(to, value);
    else
        for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

/* Both give `b` if it is NaN, so that a diverged model is noticed. */
#ifdef __AVX2__
INLINE vec larger(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec smaller(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec root(vec a) { return _mm256_sqrt_ps(a); }
#else
INLINE vec choose(ivec mask, vec a, vec b) { return (vec)((mask & (ivec)a) | (~mask & (ivec)b)); }
INLINE vec larger(vec a, vec b) { return choose(a > b, a, b); }
INLINE vec smaller(vec a, vec b) { return choose(a < b, a, b); }
INLINE vec root(vec a) {
    for (int lane = 0; lane < LANES; lane++) a[lane] = __builtin_sqrtf(a[lane]);
    return a;
}
#endif

INLINE float lane_sum(vec value) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += value[lane];
    return sum;
}

INLINE float lane_max(vec value) {
    float most = value[0];
    for (int lane = 1; lane < LANES; lane++) most = value[lane] > most ? value[lane] : most;
    return most;
}

/* e^x for x <= 87, as 2^n * e^r with |r| <= ln(2) / 2. Relative error is about 2e-7. */
INLINE vec exponential(vec x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves n in the low bits */
    x = larger(splat(-87.0f), x);
    vec shifted = x * 1.44269504f + rounder;
    vec n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln(2) in two parts */
    vec series = r * (1.0f / 720) + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return series * (vec)(((uvec)shifted + 127) << 23);
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(smaller(splat(80.0f), -x))); }
INLINE vec hyperbolic_tangent(vec x) { return 2.0f * sigmoid(2.0f * x) - 1.0f; }
