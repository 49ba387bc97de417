/* The one matrix product: out = activation(out, if added to, + left . right + bias).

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

typedef struct {
    count_t depth, columns, format;
    float *cells; /* panel after panel, each (depth in cells, its vectors * LANES), and any scales */
} packed_matrix;

/* From GELU on they are a pass of their own over a tile's results. BY_SLOPES is the backward pass
   of those before it. */
enum { IDENTITY, TANH, EXPONENTIAL, GELU, TANH_GELU, RELU, BY_SLOPES };

/* What the EXPONENTIAL activation needs for a softmax. Each has an entry for each row. */
typedef struct {
    const float *shifts; /* taken off before exponentiating */
    vec *peaks, *sums;   /* kept lane by lane: of the shifted values, and of the results */
} softmax_rows;

typedef struct {
    count_t rows;
    const float *left;       /* (rows, depth); NULL stands for zeros */
    count_t left_stride;
    count_t left_transposed; /* it lies as (depth, rows), as in a weight's gradient */
    const packed_matrix *right;
    float *out;              /* (rows, columns) */
    count_t out_stride, add;
    const float *bias;       /* (columns), or NULL */
    count_t activation;
    /* With a transposed left factor, or NULL: */
    float *left_sums;          /* (rows): each row's sum is added, which is a bias's gradient */
    const float *depth_scales; /* (depth): the left factor is multiplied by these first */
    const softmax_rows *softmax;
    float *slopes; /* laid out as `out`, or NULL: the derivative of GELU, TANH_GELU or RELU */
} product;

INLINE count_t depth_cells(const packed_matrix *matrix) {
    return cells_of(matrix->format, matrix->depth);
}

INLINE count_t panel_count(const packed_matrix *matrix) {
    return parts_of(matrix->columns, TILE_COLUMNS);
}

/* How many panels have all their vectors. The others are one short, since one very narrow panel
   is slow. It is negative for a matrix so narrow that its one panel is shorter still. */
INLINE count_t full_panels(const packed_matrix *matrix) {
    return parts_of(matrix->columns, LANES) - panel_count(matrix) * (TILE_VECTORS - 1);
}

/* A panel's first column. */
INLINE count_t panel_start(const packed_matrix *matrix, count_t panel) {
    count_t full = full_panels(matrix);
    if (full < 0) return panel * round_up(matrix->columns, LANES);
    return (panel * TILE_VECTORS - most(0, panel - full)) * LANES;
}

/* Where the panel that starts at `column` goes on from `cell`, which must begin a block. */
INLINE float *panel_at(const packed_matrix *matrix, count_t column, count_t width, count_t cell) {
    return matrix->cells + column * column_words(matrix->format, depth_cells(matrix)) +
           width * column_words(matrix->format, cell);
}

/* The floats that `cells` must hold. */
EXPORT count_t packed_size(const packed_matrix *matrix);

/* Fill in `cells` from a row-major `source`, which is (columns, depth) if `transposed`.
   With `ids`, its row n is source[ids[n]]. */
EXPORT void pack(count_t threads, const packed_matrix *matrix, const float *source,
                 count_t transposed, const int32_t *ids);

/* The same for FLOAT32 on the calling thread, from rows that lie `stride` apart. */
void pack_alone(const packed_matrix *matrix, const float *source, count_t stride, count_t transposed,
                const int32_t *ids);

EXPORT void multiply(count_t threads, const product *work);

/* Some rows and panels of the result, on the calling thread. `out` is where that part begins. */
void multiply_part(const product *work, span rows, span panels, float *out);
