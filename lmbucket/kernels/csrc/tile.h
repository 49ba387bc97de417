/* The product's innermost step: a few rows times one panel, with the sums in registers. */
#pragma once

#include "prefetch.h"
#include "product.h"

/* Some cells of the two factors. */
typedef struct {
    const float *left, *panel;
    count_t cells, rows, vectors;
    count_t row_stride, depth_stride; /* of `left`, in cells */
    count_t panel_stride; /* unless 0, each row of the sums is another panel times one left row */
} factors;

typedef struct {
    count_t format;
    factors in;
    /* For integer arithmetic: */
    const float *left_scales; /* each row's, LANES apart from block to block */
    prefetcher *next_left;    /* or NULL; it gets a turn with each block */
    float *out;
    count_t out_stride, columns, add, activation;
    const float *bias;
    softmax_rows softmax;
} tile;

typedef vec tile_sums[TILE_ROWS][TILE_VECTORS];

void run_tile(const tile *work);

/* One row waits on memory, which gives more to several streams than to one. So this does the
   tiles of ROW_PANELS whole panels at once. */
#define ROW_PANELS TILE_ROWS
void run_row_tiles(const tile *first, count_t panel_stride);

INLINE int is_applied_in_registers(count_t activation) {
    return activation == ACTIVATION_IDENTITY || activation == ACTIVATION_TANH ||
           activation == ACTIVATION_EXPONENTIAL;
}

/* Writes a tile's sums out, with the bias and an activation that is applied in registers. */
void finish_tile(const tile *work, const vec sums[][TILE_VECTORS]);

/* Applies any other activation, in a pass of its own over a finished tile. */
void activate(const tile *done, float *slopes);
