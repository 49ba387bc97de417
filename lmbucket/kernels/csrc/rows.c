/* Cheap passes over rows of features: dropout, and adding rows into a table. */
#include "team.h"

INLINE uvec scramble(uvec bits) { /* the finaliser of MurmurHash3 */
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    return bits ^ bits >> 16;
}

/* In place. The mask is a hash of the seed and the place, so the backward pass makes it again. */
void dropout(count_t size, float *values, float rate, count_t seed) {
    uvec places, key = scramble((uvec){0} + (uint32_t)seed);
    for (int lane = 0; lane < LANES; lane++) places[lane] = lane;
    int32_t threshold = (int32_t)(rate * (1 << 24));
    float gain = 1 / (1 - rate);
    for (count_t at = 0; at < size; at += LANES, places += LANES) {
        ivec kept = (ivec)(scramble(scramble(places) ^ key) >> 8) >= threshold;
        vec value = load_some(values + at, size - at, 0) * gain;
        store_some(values + at, (vec)((ivec)value & kept), size - at);
    }
}

void add_rows(count_t rows, count_t width, const int32_t *ids, const float *restrict values,
              float *restrict table) {
    for (count_t row = 0; row < rows; row++)
        for (count_t at = 0; at < width; at++) table[ids[row] * width + at] += values[row * width + at];
}
