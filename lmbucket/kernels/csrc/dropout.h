/* Dropout whose mask is a hash of the seed and the place, so the backward pass makes it again. */
#pragma once

#include "simd.h"

typedef struct {
    uvec key;
    int32_t threshold;
    float scale;
} dropout_mask;

INLINE uvec mix_bits(uvec bits) { /* the finaliser of MurmurHash3 */
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

INLINE dropout_mask make_dropout_mask(float rate, count_t seed) {
    return (dropout_mask){.key = mix_bits((uvec){0} + (uint32_t)seed),
                          .threshold = (int32_t)(rate * (1 << 24)),
                          .scale = 1 / (1 - rate)};
}

/* What the values from `place` on are multiplied by. */
INLINE vec mask_at(dropout_mask mask, count_t place) {
    if (!mask.threshold) return splat(1);
    uvec bits = mix_bits(mix_bits((uvec)LANE_NUMBERS + (uint32_t)place) ^ mask.key);
    return (vec)((ivec)splat(mask.scale) & ((ivec)(bits >> 8) >= mask.threshold));
}
