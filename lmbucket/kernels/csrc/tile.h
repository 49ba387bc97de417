/* The product's innermost step: a few rows times one panel, with the sums in registers. */
#pragma once

#include "product.h"

typedef struct {
    count_t cells; /* of depth */
    const float *left, *panel;
    count_t row_stride, depth_stride; /* of `left`, in cells */
    float *out;
    count_t out_stride, columns, add, activation;
    const float *bias;
    softmax_rows softmax;
} tile;

typedef void tile_function(const tile *work);

/* By whether cells are bfloat16, then rows - 1, then vectors - 1. */
extern tile_function *const TILES[1 + WITH_BF16][TILE_ROWS][TILE_VECTORS];

/* One row waits on memory, which gives more to several streams than to one. So this does the
   float32 tiles of SIDE_PANELS whole panels at once. */
#define SIDE_PANELS TILE_ROWS
void run_row_tiles(const tile *first, count_t panel_stride);

/* One of the activations from GELU on, over a finished tile. */
void activate(const tile *done, count_t rows, float *slopes);
