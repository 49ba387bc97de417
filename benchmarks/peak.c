/* The machine's speed limit: multiply-adds on a tile of registers, with no memory to wait for. */
#include "../lmbucket/kernels/csrc/bf16.h"

#define SUMS (LANES == 16 ? 24 : 12)

INLINE float spin(int bf16, count_t turns, float seed) {
    vec sums[SUMS], a = splat(seed) + __builtin_convertvector(LANE_NUMBERS, vec) * 0.37f, b = 1 / a;
    UNROLLED for (int n = 0; n < SUMS / 2; n++) sums[n] = splat(n), sums[n + SUMS / 2] = a * (float)n;
    for (count_t turn = 0; turn < turns; turn++) {
        __asm__("" : "+v"(a)); /* or the product would be taken out of the loop */
#pragma GCC unroll 24
        for (int n = 0; n < SUMS; n++)
            sums[n] = bf16 ? add_pair_products(sums[n], a, b) : sums[n] + a * b;
    }
#pragma GCC unroll 24
    for (int n = 0; n < SUMS; n++) a += sums[n];
    return lane_sum(a);
}

volatile float result;

/* Returns the floating-point operations that it did. */
double run_tile(count_t bf16, count_t turns) {
    result = bf16 ? spin(1, turns, result + 1) : spin(0, turns, result + 1);
    result = 0;
    return 2.0 * (1 + !!bf16) * LANES * SUMS * turns;
}

/* Reads `count` floats, a multiple of 4 * LANES, and returns the bytes. */
double read_memory(const float *from, count_t count) {
    vec sums[4] = {{0}};
    for (count_t at = 0; at < count / 4; at += LANES)
        UNROLLED for (int n = 0; n < 4; n++) sums[n] += load(from + n * (count / 4) + at);
    result = lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
    result = 0;
    return 4.0 * count;
}
