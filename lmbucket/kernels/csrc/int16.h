/* Pairs of 16-bit integers, one pair to a lane, with the earlier number in the low half.

   A block of a row or a column is stored as integers and one scale. The scale keeps the block's
   Euclidean norm within LEFT_NORM or RIGHT_NORM, so by Cauchy and Schwarz a sum of products over
   the block fits in 32 bits, whatever the data. A NaN, or a value whose square overflows float32,
   makes the scale and so the result NaN or infinite. */
#pragma once

#include "simd.h"

#define INT16_BLOCK 256 /* values that share a scale */
#define INT8_BLOCK 64
/* Rounding adds at most 8 to a norm, and (32750 + 8) * (65500 + 8) < 2^31. A left factor is
   rounded at every use, so it gets the norm that fits in 16 bits without a search for its peak. */
#define LEFT_NORM 32750.0f
#define RIGHT_NORM 65500.0f

typedef int16_t short_vec __attribute__((vector_size(LANES * 4)));
typedef int8_t byte_vec __attribute__((vector_size(LANES * 2)));

INLINE vec scale_for_norm(vec sum_of_squares, float norm) {
    const float underflowed = 1e-35f; /* more than the squares that were too small to count */
    return vec_sqrt(sum_of_squares + underflowed) * (1 / norm);
}

/* The nearest integer to value * factor, in the low half of each lane. */
INLINE uvec nearest_integers(vec value, vec factor) {
    const float rounder = 12582912.0f; /* beside which a float32 has no bits for a fraction */
    return (uvec)vec_fma(value, factor, splat(rounder));
}

/* Each lane of `first` with the same lane of `second`. */
INLINE vec integers_across(uvec first, uvec second) {
    return (vec)((first & 0xffff) | second << 16);
}

/* Neighbours among the 2 LANES numbers of `first` and then `second`. */
INLINE vec integers_along(uvec first, uvec second) {
#if defined(__AVX512F__)
    ivec low_halves = LANE_NUMBERS * 4 + ((LANE_NUMBERS * 4 + 2) << 16);
    return (vec)_mm512_permutex2var_epi16((__m512i)first, (__m512i)low_halves, (__m512i)second);
#elif defined(NATIVE)
    __m256i by_halves = _mm256_packus_epi32((__m256i)(first & 0xffff), (__m256i)(second & 0xffff));
    return (vec)_mm256_permute4x64_epi64(by_halves, _MM_SHUFFLE(3, 1, 2, 0));
#else
    return integers_across(SHUFFLE(first, second, EVEN_LANE), SHUFFLE(first, second, ODD_LANE));
#endif
}

/* The low or the high bytes of each lane's four numbers. Given those two, they give back `first`
   and `second`. */
INLINE vec low_bytes(vec first, vec second) {
    return (vec)(((uvec)first & 0x00ff00ff) | ((uvec)second << 8 & ~0x00ff00ffu));
}
INLINE vec high_bytes(vec first, vec second) {
    return (vec)(((uvec)first >> 8 & 0x00ff00ff) | ((uvec)second & ~0x00ff00ffu));
}

/* `total` gains a block's sums, which are 32-bit integers, times its scales. */
INLINE vec add_scaled_integers(vec total, vec sums, vec right_scales, float left_scale) {
    vec unscaled = __builtin_convertvector((ivec)sums, vec);
    return vec_fma(unscaled * right_scales, splat(left_scale), total);
}

/* A vector of pairs, from and to half a vector of 8-bit integers. */
INLINE vec load_bytes(const void *from) {
#if defined(__AVX512F__)
    return (vec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from));
#elif defined(NATIVE)
    return (vec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#else
    byte_vec bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (vec)__builtin_convertvector(bytes, short_vec);
#endif
}

INLINE void store_bytes(void *to, vec pairs) {
    byte_vec bytes = __builtin_convertvector((short_vec)pairs, byte_vec);
    memcpy(to, &bytes, sizeof bytes);
}

#if defined(__AVX512F__)
#define VNNI_INSTRUCTION "vpdpwssd"
#elif defined(NATIVE) && defined(RECENT_ASSEMBLER)
#define VNNI_INSTRUCTION "%{vex%} vpdpwssd" /* as on CPUs that have it without AVX-512 */
#endif

/* Whether this CPU has VNNI at this build's width. */
int cpu_has_vnni(void);

/* `sum` holds 32-bit integers. VNNI gives the same ones in one instruction, which is assembly
   because a build also runs on CPUs without it. The others are assembly because the compiler
   would regroup a tile's sums, and run out of registers. */
INLINE vec add_integer_products(int vnni, vec sum, vec a, vec b) {
#ifdef VNNI_INSTRUCTION
    if (vnni) {
        __asm__(VNNI_INSTRUCTION " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
#ifdef NATIVE
    vec products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#elif defined(__SSE2__) && LANES == 4
    __asm__("pmaddwd %2, %1; paddd %1, %0" : "+x"(sum), "+x"(a) : "x"(b));
    return sum;
#else
    ivec low_a = (ivec)((uvec)a << 16) >> 16, low_b = (ivec)((uvec)b << 16) >> 16;
    return (vec)((ivec)sum + low_a * low_b + ((ivec)a >> 16) * ((ivec)b >> 16));
#endif
}
