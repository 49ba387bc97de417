/* From a row of a tile's sums to its results: what was there, the bias, and tanh or a softmax's part. */
#pragma once

#include <math.h>

#include "tile.h"

#define EACH_OF_ROW UNROLLED for (int vector = 0; vector < vectors; vector++)
#define REAL_LANES (vector == vectors - 1 ? last : LANES)

/* The last vector has `last` real lanes. Give it a copy of the tile, which its stores cannot be
   aliases of. */
INLINE void finish_row(const tile *work, int activation, int vectors, count_t last, count_t row,
                       const vec *sums) {
    float *out = work->out + row * work->out_stride;
    vec values[TILE_VECTORS];
    EACH_OF_ROW values[vector] = sums[vector];
    if (work->add) EACH_OF_ROW values[vector] += load_some(out + vector * LANES, REAL_LANES);
    if (work->bias) EACH_OF_ROW values[vector] += load_some(work->bias + vector * LANES, REAL_LANES);
    if (activation == TANH) EACH_OF_ROW values[vector] = hyperbolic_tangent(values[vector]);
    if (activation == EXPONENTIAL) {
        vec peak = work->softmax.peaks[row], total = work->softmax.sums[row];
        if (last < LANES) values[vectors - 1] += choose(first_lanes(last), splat(0), splat(-INFINITY));
        EACH_OF_ROW {
            vec shifted = values[vector] - work->softmax.shifts[row];
            peak = larger(peak, shifted);
            total += values[vector] = exponential(shifted);
        }
        work->softmax.peaks[row] = peak, work->softmax.sums[row] = total;
    }
    EACH_OF_ROW store_some(out + vector * LANES, values[vector], REAL_LANES);
}
