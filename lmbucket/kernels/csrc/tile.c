/* One tile, written once and compiled for each size, so that its loops unroll into registers. */
#include "tile.h"

#include <math.h>

#define EACH_ROW UNROLLED for (int row = 0; row < rows; row++)
#define EACH_VECTOR UNROLLED for (int vector = 0; vector < vectors; vector++)
#define FETCH_AHEAD 512 /* floats of the panel */
#define LINE 16         /* floats in a cache line */

/* As bits, since a pair of bfloat16 may spell a denormal float32, which arithmetic would flush. */
INLINE vec splat_cell(const float *from) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)(bits + (uvec){0});
}

INLINE void accumulate(const tile *work, int bf16, int rows, int vectors,
                       vec sums[TILE_ROWS][TILE_VECTORS]) {
    const float *left = work->left, *panel = work->panel;
    const float *end = panel + work->cells * vectors * LANES;
    count_t row_stride = work->row_stride, depth_stride = work->depth_stride;
    EACH_ROW EACH_VECTOR sums[row][vector] = splat(0);
#pragma GCC unroll 4
    for (; panel < end; panel += vectors * LANES, left += depth_stride) {
        vec right[TILE_VECTORS];
        EACH_VECTOR {
            right[vector] = load(panel + vector * LANES);
            if (vector * LANES % LINE == 0) __builtin_prefetch(panel + FETCH_AHEAD + vector * LANES);
        }
        EACH_ROW {
            vec value = splat_cell(left + row * row_stride);
            EACH_VECTOR sums[row][vector] =
                bf16 ? add_pair_products(sums[row][vector], value, right[vector])
                     : sums[row][vector] + value * right[vector];
        }
    }
}

INLINE void finish(const tile *work, int rows, int vectors, vec sums[][TILE_VECTORS]) {
    float *out = work->out;
    count_t stride = work->out_stride, last = work->columns - (vectors - 1) * LANES;
#define REAL_LANES (vector == vectors - 1 ? last : LANES)
#define PLACE (out + row * stride + vector * LANES)
    if (work->add) EACH_ROW EACH_VECTOR sums[row][vector] += load_some(PLACE, REAL_LANES);
    if (work->bias) EACH_VECTOR {
        vec bias = load_some(work->bias + vector * LANES, REAL_LANES);
        EACH_ROW sums[row][vector] += bias;
    }
    if (work->activation == TANH)
        EACH_ROW EACH_VECTOR sums[row][vector] = hyperbolic_tangent(sums[row][vector]);
    if (work->activation == EXPONENTIAL) {
        softmax_rows softmax = work->softmax;
        vec spare_lanes = choose(first_lanes(last), splat(0), splat(-INFINITY));
        EACH_ROW {
            vec peak = softmax.peaks[row], total = softmax.sums[row];
            sums[row][vectors - 1] += spare_lanes;
            EACH_VECTOR {
                vec shifted = sums[row][vector] - softmax.shifts[row];
                peak = larger(peak, shifted);
                total += sums[row][vector] = exponential(shifted);
            }
            softmax.peaks[row] = peak, softmax.sums[row] = total;
        }
    }
    EACH_ROW EACH_VECTOR store_some(PLACE, sums[row][vector], REAL_LANES);
}

INLINE void run_tile(const tile *work, int bf16, int rows, int vectors) {
    EACH_ROW EACH_VECTOR __builtin_prefetch(
        work->out + row * work->out_stride + vector * LANES + LANES - 1, 1);
    vec sums[TILE_ROWS][TILE_VECTORS];
    accumulate(work, bf16, rows, vectors, sums);
    finish(work, rows, vectors, sums);
}

#define EACH_PANEL UNROLLED for (int panel = 0; panel < SIDE_PANELS; panel++)

void run_row_tiles(const tile *first, count_t panel_stride) {
    const int vectors = TILE_VECTORS;
    vec sums[SIDE_PANELS][TILE_VECTORS] = {{{0}}};
    for (count_t cell = 0; cell < first->cells; cell++) {
        vec value = splat_cell(first->left + cell * first->depth_stride);
        const float *right = first->panel + cell * TILE_COLUMNS;
        EACH_PANEL EACH_VECTOR {
            const float *from = right + panel * panel_stride + vector * LANES;
            if (vector * LANES % LINE == 0) __builtin_prefetch(from + FETCH_AHEAD / 4);
            sums[panel][vector] += value * load(from);
        }
    }
    tile each = *first;
    EACH_PANEL {
        finish(&each, 1, vectors, &sums[panel]);
        each.out += TILE_COLUMNS;
        if (each.bias) each.bias += TILE_COLUMNS;
    }
}

#if TILE_ROWS == 8
#define FOR_ROWS(f, bf16) \
    f(bf16, 1) f(bf16, 2) f(bf16, 3) f(bf16, 4) f(bf16, 5) f(bf16, 6) f(bf16, 7) f(bf16, 8)
#define FOR_VECTORS(f, bf16, rows) f(bf16, rows, 1) f(bf16, rows, 2) f(bf16, rows, 3)
#elif TILE_ROWS == 6
#define FOR_ROWS(f, bf16) f(bf16, 1) f(bf16, 2) f(bf16, 3) f(bf16, 4) f(bf16, 5) f(bf16, 6)
#define FOR_VECTORS(f, bf16, rows) f(bf16, rows, 1) f(bf16, rows, 2)
#else
#define FOR_ROWS(f, bf16) f(bf16, 1) f(bf16, 2) f(bf16, 3) f(bf16, 4)
#define FOR_VECTORS(f, bf16, rows) f(bf16, rows, 1) f(bf16, rows, 2)
#endif

#define DEFINE_TILE(bf16, rows, vectors)                             \
    static void tile_##bf16##_##rows##_##vectors(const tile *work) { \
        run_tile(work, bf16, rows, vectors);                         \
    }
#define DEFINE_TILES(bf16, rows) FOR_VECTORS(DEFINE_TILE, bf16, rows)
#define NAME_TILE(bf16, rows, vectors) tile_##bf16##_##rows##_##vectors,
#define NAME_TILES(bf16, rows) {FOR_VECTORS(NAME_TILE, bf16, rows)},

FOR_ROWS(DEFINE_TILES, 0)
#if WITH_BF16
FOR_ROWS(DEFINE_TILES, 1)
#endif

tile_function *const TILES[1 + WITH_BF16][TILE_ROWS][TILE_VECTORS] = {
    {FOR_ROWS(NAME_TILES, 0)},
#if WITH_BF16
    {FOR_ROWS(NAME_TILES, 1)},
#endif
};
