/* Pairs of bfloat16 numbers, one pair to a lane, with the earlier number in the low half. */
#pragma once

#include "simd.h"

#define WITH_BF16 (LANES == 16)

#if defined(__AVX512F__) && __GNUC__ >= 10
/* This build also runs on CPUs without these two instructions. They are volatile assembly because
   the compiler moves an intrinsic out of its `if (bf16)`, to where float32 work would meet it. */
#define NATIVE_BF16

/* Neighbours among the 2 LANES numbers of `first` and then `second`. */
INLINE vec pair_along(vec first, vec second) {
    vec pairs;
    __asm__ volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
}

#define SAME_LANE_OF_BOTH(lane) ((lane) + (((lane) + LANES) << 16))
/* Each lane of `first` with the same lane of `second`. */
INLINE vec pair_across(vec first, vec second) {
    __m512i sources = (__m512i)(ivec){MAP_LANES(SAME_LANE_OF_BOTH)};
    return (vec)_mm512_permutexvar_epi16(sources, (__m512i)pair_along(first, second));
}

INLINE vec add_pair_products(vec sum, vec a, vec b) {
    __asm__ volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
/* The same arithmetic, slowly, so that the logic around it can be tested on any CPU. */
INLINE uvec rounded_to_even(vec value) {
    uvec bits = (uvec)value;
    return (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
}

INLINE vec pair_across(vec first, vec second) {
    return (vec)(rounded_to_even(first) >> 16 | rounded_to_even(second));
}

INLINE vec pair_along(vec first, vec second) {
    return pair_across(SHUFFLE(first, second, EVEN_LANE), SHUFFLE(first, second, ODD_LANE));
}

INLINE vec add_pair_products(vec sum, vec a, vec b) {
    sum += (vec)((uvec)a & 0xffff0000) * (vec)((uvec)b & 0xffff0000);
    return sum + (vec)((uvec)a << 16) * (vec)((uvec)b << 16);
}
#endif
