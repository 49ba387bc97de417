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
    const float *left_scales; /* for integers: each row's, LANES apart from block to block */
    prefetcher *next_left;    /* or NULL; integers and AMX give it a turn with each block */
    int is_first_sweep;       /* of these panels, which are then not yet in the cache */
    float *out;
    count_t out_stride, columns, add, activation;
    const float *bias;
    softmax_rows softmax;
} tile;

typedef vec tile_sums[MAX_TILE_ROWS][TILE_VECTORS];

/* A tile that `runs_on_amx` must come between these two, with so many rows. */
amx_shapes begin_amx_tiles(count_t rows);
void end_amx_tiles(amx_shapes before);
void sum_on_amx(const tile *work, tile_sums out);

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
