/* Turns a row of a tile's sums into results: adds what was there and the bias, and then applies
   tanh or a softmax's exponential. */
#pragma once

#include <math.h>

#include "tile.h"

#define FOR_EACH_VECTOR UNROLLED for (int vector = 0; vector < vectors; vector++)
#define REAL_LANES (vector == vectors - 1 ? last : LANES)

/* The last vector has `last` real lanes. Give it a copy of the tile, which its stores cannot be
   aliases of. */
INLINE void finish_row(const tile *work, int activation, int vectors, count_t last, count_t row,
                       const vec *sums) {
    float *out = work->out + row * work->out_stride;
    vec values[TILE_VECTORS];
    FOR_EACH_VECTOR values[vector] = sums[vector];
    if (work->add)
        FOR_EACH_VECTOR values[vector] += load_up_to(out + vector * LANES, REAL_LANES);
    if (work->bias)
        FOR_EACH_VECTOR values[vector] += load_up_to(work->bias + vector * LANES, REAL_LANES);
    if (activation == ACTIVATION_TANH)
        FOR_EACH_VECTOR values[vector] = vec_tanh(values[vector]);
    if (activation == ACTIVATION_EXPONENTIAL) {
        vec peak = work->softmax.peaks[row], total = work->softmax.sums[row];
        if (last < LANES)
            values[vectors - 1] += where(first_lanes(last), splat(0), splat(-INFINITY));
        FOR_EACH_VECTOR {
            vec shifted = values[vector] - work->softmax.shifts[row];
            peak = vec_max(peak, shifted);
            values[vector] = vec_exp(shifted);
            total += values[vector];
        }
        work->softmax.peaks[row] = peak;
        work->softmax.sums[row] = total;
    }
    FOR_EACH_VECTOR store_up_to(out + vector * LANES, values[vector], REAL_LANES);
}
