/* The inside of the one matrix product, which interface.h declares.

   The right factor is packed beforehand into panels a few vectors wide, which all threads share.
   Its format (formats.h) decides the arithmetic. The left one is float32, and is rounded to that
   arithmetic as it is read. Results are float32.

   Each result adds its terms in an order that depends on the depth alone, so a row comes out the
   same, bit for bit, whatever rows stand beside it and however the work is cut. */
#pragma once

#include "formats.h"
#include "team.h"

/* A tile's sums, a row of its panel and one value of the left factor must fit in the registers. */
#if LANES == 16
#define TILE_ROWS 8
#define TILE_VECTORS 3
#elif LANES == 8
#define TILE_ROWS 6
#define TILE_VECTORS 2
#else
#define TILE_ROWS 4
#define TILE_VECTORS 2
#endif
#define TILE_COLUMNS (TILE_VECTORS * LANES)
_Static_assert(SLAB_COLUMNS % TILE_COLUMNS == 0, "a slab is whole panels");
#define MAX_TILE_ROWS (WITH_AMX ? AMX_ROWS : TILE_ROWS)

INLINE count_t tile_rows(int format) { return is_for_amx(format) ? AMX_ROWS : TILE_ROWS; }

/* Vectors are faster for a few rows of int16, to the same result. In bf16 they round otherwise. */
INLINE int runs_on_amx(int format, count_t rows) {
    return is_split(format) ? rows > TILE_ROWS : is_for_amx(format);
}

/* The output layer's activation. It needs `softmax`, so the interface does not offer it. */
enum { ACTIVATION_EXPONENTIAL = -1 };

/* What ACTIVATION_EXPONENTIAL needs for a softmax. Each has an entry for each row. */
typedef struct softmax_rows {
    const float *shifts; /* taken off before exponentiating */
    vec *peaks, *sums;   /* kept lane by lane: of the shifted values, and of the results */
} softmax_rows;

INLINE count_t depth_cells(const packed_matrix *matrix) {
    return cells_of(matrix->format, matrix->depth);
}

INLINE count_t panel_count(const packed_matrix *matrix) {
    return ceil_div(matrix->columns, TILE_COLUMNS);
}

/* How many panels have all their vectors. The others are one short, since one very narrow panel
   is slow. It is negative for a matrix so narrow that its one panel is shorter still. */
INLINE count_t full_panels(const packed_matrix *matrix) {
    return ceil_div(matrix->columns, LANES) - panel_count(matrix) * (TILE_VECTORS - 1);
}

/* A panel's first column. */
INLINE count_t panel_start(const packed_matrix *matrix, count_t panel) {
    count_t full = full_panels(matrix);
    if (full < 0) return panel * round_up(matrix->columns, LANES);
    return (panel * TILE_VECTORS - max(0, panel - full)) * LANES;
}

/* Where the panel that starts at `column` goes on from `cell`, which must begin a block. */
INLINE float *panel_at(const packed_matrix *matrix, count_t column, count_t width, count_t cell) {
    return matrix->cells + column * column_words(matrix->format, depth_cells(matrix)) +
           width * column_words(matrix->format, cell);
}

/* As `pack`, for FORMAT_FLOAT32 on the calling thread, from rows that lie `stride` apart. */
void pack_serial(const packed_matrix *matrix, const float *source, count_t stride,
                 count_t transposed, const int32_t *ids);

/* Some rows and panels of the result, on the calling thread. `out` is where that part begins. */
void multiply_part(const product *work, span rows, span panels, float *out);
