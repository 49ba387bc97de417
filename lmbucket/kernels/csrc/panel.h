/* A few rows times weights that were packed beforehand.

   BLAS repacks its second matrix on every call. For the recurrent product, with a batch's few
   dozen rows, that costs about as much as the arithmetic; here it is paid once a batch.
   A panel is (depth, vectors * LANES), with one or two vectors. */
#pragma once

#include "simd.h"

#define TILE_ROWS 6 /* 6 x 2 sums, 2 weights and a broadcast fill 15 of the 16 registers */

INLINE void tile(int rows, int vectors, count_t depth, const float *a, const float *panel,
                 float *out, count_t out_stride) {
    vec sums[TILE_ROWS][2];
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) sums[row][0] = sums[row][1] = splat(0);
#pragma GCC unroll 4
    for (count_t k = 0; k < depth; k++, panel += vectors * LANES) {
        vec first = load(panel), second = load(panel + (vectors - 1) * LANES);
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            vec value = splat(a[row * depth + k]);
            sums[row][0] += value * first;
            if (vectors == 2) sums[row][1] += value * second;
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        store(out + row * out_stride, sums[row][0]);
        if (vectors == 2) store(out + row * out_stride + LANES, sums[row][1]);
    }
}

/* out (rows, vectors * LANES) = a (rows, depth) . panel */
static __attribute__((noinline)) void panel_product(count_t rows, int vectors, count_t depth,
                                                    const float *a, const float *panel, float *out,
                                                    count_t out_stride) {
    /* Even tiles: a last one of a row or two would wait on its own additions. */
    for (count_t tiles = parts_of(rows, TILE_ROWS); tiles > 0; tiles--) {
        count_t taken = parts_of(rows, tiles);
#define TILE_CASE(n)                                  \
    case n:                                           \
        if (vectors == 2)                             \
            tile(n, 2, depth, a, panel, out, out_stride); \
        else                                          \
            tile(n, 1, depth, a, panel, out, out_stride); \
        break;
        switch (taken) { TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6) }
#undef TILE_CASE
        rows -= taken, a += taken * depth, out += taken * out_stride;
    }
}
