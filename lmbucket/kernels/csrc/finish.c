/* From a tile's sums to its results: what was there, the bias, and tanh or a softmax's part. */
#include <math.h>

#include "tile.h"

#define EACH_VECTOR UNROLLED for (int vector = 0; vector < vectors; vector++)
#define REAL_LANES (vector == vectors - 1 ? last : LANES)

/* The last vector has `last` real lanes. */
INLINE void finish_rows(const tile *work, int activation, int vectors, count_t last,
                        const vec sums[][TILE_VECTORS]) {
    const tile copy = *work; /* which the stores cannot be aliases of */
    vec bias[TILE_VECTORS];
    EACH_VECTOR bias[vector] = splat(-0.0f); /* adding it changes no bit */
    if (copy.bias) EACH_VECTOR bias[vector] = load_some(copy.bias + vector * LANES, REAL_LANES);
    vec spare_lanes = choose(first_lanes(last), splat(0), splat(-INFINITY));
    for (count_t row = 0; row < copy.in.rows; row++) {
        float *out = copy.out + row * copy.out_stride;
        vec values[TILE_VECTORS];
        EACH_VECTOR values[vector] = sums[row][vector];
        if (copy.add) EACH_VECTOR values[vector] += load_some(out + vector * LANES, REAL_LANES);
        EACH_VECTOR values[vector] += bias[vector];
        if (activation == TANH) EACH_VECTOR values[vector] = hyperbolic_tangent(values[vector]);
        if (activation == EXPONENTIAL) {
            vec peak = copy.softmax.peaks[row], total = copy.softmax.sums[row];
            if (last < LANES) values[vectors - 1] += spare_lanes;
            EACH_VECTOR {
                vec shifted = values[vector] - copy.softmax.shifts[row];
                peak = larger(peak, shifted);
                total += values[vector] = exponential(shifted);
            }
            copy.softmax.peaks[row] = peak, copy.softmax.sums[row] = total;
        }
        EACH_VECTOR store_some(out + vector * LANES, values[vector], REAL_LANES);
    }
}

INLINE void finish_as(const tile *work, int activation, const vec sums[][TILE_VECTORS]) {
    count_t last = work->columns - (work->in.vectors - 1) * LANES;
    if (work->columns == TILE_COLUMNS)
        finish_rows(work, activation, TILE_VECTORS, LANES, sums);
    else if (work->in.vectors == TILE_VECTORS)
        finish_rows(work, activation, TILE_VECTORS, last, sums);
    else if (work->in.vectors == 1)
        finish_rows(work, activation, 1, last, sums);
    else
        finish_rows(work, activation, 2, last, sums);
}

void finish_tile(const tile *work, const vec sums[][TILE_VECTORS]) {
    switch (work->activation) {
    case TANH: return finish_as(work, TANH, sums);
    case EXPONENTIAL: return finish_as(work, EXPONENTIAL, sums);
    default: return finish_as(work, IDENTITY, sums);
    }
}
