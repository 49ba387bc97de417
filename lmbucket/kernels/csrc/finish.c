/* Finishes a tile of any size and format, from sums that were left in memory. */
#include "finish.h"

INLINE void finish_rows(const tile *work, int activation, int vectors, count_t last,
                        const vec sums[][TILE_VECTORS]) {
    const tile copy = *work;
    for (count_t row = 0; row < copy.in.rows; row++)
        finish_row(&copy, activation, vectors, last, row, sums[row]);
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
    case ACTIVATION_TANH: return finish_as(work, ACTIVATION_TANH, sums);
    case ACTIVATION_EXPONENTIAL: return finish_as(work, ACTIVATION_EXPONENTIAL, sums);
    default: return finish_as(work, ACTIVATION_IDENTITY, sums);
    }
}
