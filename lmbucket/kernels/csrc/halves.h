/* A vector of float32 in half the memory, as bfloat16 or float16. Storing is only for values that
   come back the same, so how it rounds does not matter. */
#pragma once

#include "simd.h"

typedef uint16_t half_vec __attribute__((vector_size(LANES * 2)));

INLINE uvec load_halves(const void *from) {
#if defined(__AVX512F__)
    return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
#elif defined(NATIVE)
    return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
#else
    half_vec halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, uvec);
#endif
}

INLINE void store_halves(void *to, uvec bits) {
    half_vec halves = __builtin_convertvector(bits, half_vec);
    memcpy(to, &halves, sizeof halves);
}

INLINE vec load_bfloat16(const void *from) { return (vec)(load_halves(from) << 16); }
INLINE void store_bfloat16(void *to, vec values) { store_halves(to, (uvec)values >> 16); }

#define FLOAT16_REBIAS (112 << 23) /* from its exponent's bias, 15, to float32's */

INLINE vec load_float16(const void *from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
#elif defined(__F16C__) && defined(NATIVE)
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
#else
    uvec bits = load_halves(from);
    ivec size = (ivec)bits & 0x7fff;
    vec denormal = __builtin_convertvector(size, vec) * 0x1p-24f;
    vec unsigned_value = where(size < 0x400, denormal, (vec)((size << 13) + FLOAT16_REBIAS));
    return (vec)((uvec)unsigned_value | (bits & 0x8000) << 16);
#endif
}

INLINE void store_float16(void *to, vec values) {
    uvec size = (uvec)values & INT32_MAX;
    ivec is_denormal = (vec)size < 0x1p-14f;
    vec steps = where(is_denormal, (vec)size, splat(0)) * 0x1p24f;
    vec bits = where(is_denormal, (vec)__builtin_convertvector(steps, ivec),
                     (vec)((size - FLOAT16_REBIAS) >> 13));
    store_halves(to, ((uvec)bits & 0x7fff) | ((uvec)values >> 16 & 0x8000));
}
