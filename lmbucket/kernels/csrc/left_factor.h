/* Makes a few rows of a product's left factor ready for the tiles, in the first-level cache. */
#pragma once

#include "product.h"

#define BLOCK_DEPTH 512 /* cells: the most that are made ready at once */
#define BLOCK_SCALES (2 * BLOCK_DEPTH / INT16_BLOCK)
#define STRIP_ROWS (LANES / TILE_ROWS * TILE_ROWS) /* of a transposed factor, in one vector */
#define STRIPS (48 / STRIP_ROWS)

/* A tile's rows as pairs. For integers, lane n of a block's scales is row n's. */
typedef struct {
    vec scales[BLOCK_SCALES];
    float cells[MAX_TILE_ROWS][BLOCK_DEPTH + LANES];
} paired_rows;

/* Rows of a transposed factor, one to a lane. */
typedef struct {
    vec scales[BLOCK_SCALES];
    vec cells[BLOCK_DEPTH + 1]; /* one more, to spread strips over the cache's sets */
} strip;

/* Rounds a tile's rows of `work->left`, over some cells of the depth. */
void pair_rows(const product *work, span rows, span cells, paired_rows *out);

/* The same for up to STRIPS * STRIP_ROWS rows of a transposed factor, in any arithmetic. In place,
   each value of such a row would lie in a cache line of its own. Their sums are added to
   `row_sums`, unless it is NULL. */
void gather_strips(const product *work, span rows, span cells, float *row_sums, strip *out);

/* The first `cells` of a strip as rows, with zeros to the end of a vector. AMX reads only rows. */
void transpose_strip(const strip *from, count_t cells, paired_rows *out);

/* Each SPLIT_CELLS of a row become a vector of low bytes and one of high bytes. What lies past
   `cells` is left to chance, since it meets the right factor's zeros. */
void split_rows(paired_rows *paired, count_t rows, count_t cells);
