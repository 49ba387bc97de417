/* A few rows times a packed panel, which is (depth, vectors * LANES) with one or two vectors.

   BLAS repacks its second matrix on every call. For the recurrent product, with a batch's few
   dozen rows, that costs about as much as the arithmetic; with panels it is paid once a batch. */
#pragma once

#include "simd.h"

#define TILE_ROWS 6 /* 6 x 2 sums, 2 weights and a broadcast fill 15 of the 16 registers */

typedef struct {
    const float *values;
    count_t row_stride, depth_stride;
} strided;

INLINE void tile(int rows, int vectors, count_t depth, strided a, const float *panel, int add,
                 float *out, count_t out_stride, count_t columns) {
    vec sums[TILE_ROWS][2];
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++) {
        sums[row][0] = sums[row][1] = splat(0);
        __builtin_prefetch(out + row * out_stride + vectors * LANES - 1, 1);
    }
#pragma GCC unroll 4
    for (count_t k = 0; k < depth; k++, panel += vectors * LANES, a.values += a.depth_stride) {
        vec first = load(panel), second = load(panel + (vectors - 1) * LANES);
#pragma GCC unroll 6
        for (int row = 0; row < rows; row++) {
            vec value = splat(a.values[row * a.row_stride]);
            sums[row][0] += value * first;
            if (vectors == 2) sums[row][1] += value * second;
        }
    }
#pragma GCC unroll 6
    for (int row = 0; row < rows; row++)
#pragma GCC unroll 2
        for (int vector = 0; vector < vectors; vector++) {
            float *at = out + row * out_stride + vector * LANES;
            count_t left = columns - vector * LANES;
            store_some(at, add ? sums[row][vector] + load_some(at, left, 0) : sums[row][vector], left);
        }
}

/* out (rows, columns) = or += a (rows, depth) . panel, for up to TILE_ROWS rows. */
INLINE void any_tile(count_t rows, count_t depth, strided a, const float *panel, int add,
                     float *out, count_t out_stride, count_t columns) {
#define TILE_CASE(n)                                                   \
    case n:                                                            \
        if (columns > LANES)                                           \
            tile(n, 2, depth, a, panel, add, out, out_stride, columns); \
        else                                                           \
            tile(n, 1, depth, a, panel, add, out, out_stride, columns); \
        break;
    switch (rows) { TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6) }
#undef TILE_CASE
}

/* How many of `rows` go into the next tile: a last one of a row or two would wait on itself. */
INLINE count_t tile_rows(count_t rows) { return parts_of(rows, parts_of(rows, TILE_ROWS)); }

/* A panel from `columns` columns of a row-major matrix, filled up with zeros. */
INLINE void pack_panel(count_t depth, count_t columns, const float *from, count_t stride, float *to) {
    for (count_t k = 0; k < depth; k++)
        for (count_t at = 0; at < columns; at += LANES, to += LANES)
            store(to, load_some(from + k * stride + at, columns - at, 0));
}

/* One vector of a panel, from `count` rows of a matrix; spare lanes repeat the last of them. */
INLINE void pack_transposed(count_t depth, count_t count, const float *from, count_t stride,
                            float *to, count_t to_stride) {
    const float *rows[LANES];
    for (int lane = 0; lane < LANES; lane++) rows[lane] = from + least(lane, count - 1) * stride;
    count_t k = 0;
#ifdef __AVX2__
    for (; k + 4 <= depth; k += 4) {
        vec in[4];
        for (int n = 0; n < 4; n++) in[n] = _mm256_loadu2_m128(rows[n + 4] + k, rows[n] + k);
        vec low[] = {_mm256_unpacklo_ps(in[0], in[1]), _mm256_unpacklo_ps(in[2], in[3])};
        vec high[] = {_mm256_unpackhi_ps(in[0], in[1]), _mm256_unpackhi_ps(in[2], in[3])};
        store(to + k * to_stride, _mm256_shuffle_ps(low[0], low[1], 0x44));
        store(to + (k + 1) * to_stride, _mm256_shuffle_ps(low[0], low[1], 0xee));
        store(to + (k + 2) * to_stride, _mm256_shuffle_ps(high[0], high[1], 0x44));
        store(to + (k + 3) * to_stride, _mm256_shuffle_ps(high[0], high[1], 0xee));
    }
#endif
    for (; k < depth; k++)
        for (int lane = 0; lane < LANES; lane++) to[k * to_stride + lane] = rows[lane][k];
}
