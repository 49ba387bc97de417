/* Lays a product's right factor out in panels. */
#include "product.h"

#define LARGE_CELLS (1 << 19)
#define CELLS_AT_ONCE 16 /* rows of the source that stay in cache while each panel takes its part */

typedef struct {
    const packed_matrix *matrix;
    const float *source;
    count_t stride;
    const int32_t *ids;
    int is_large; /* so that it would leave the cache before it is read */
} packing;

INLINE void put(int is_large, float *to, vec cells) {
    if (is_large)
        store_far(to, cells);
    else
        store(to, cells);
}

INLINE const float *source_row(const packing *job, count_t row) {
    return job->source + (job->ids ? job->ids[row] : row) * job->stride;
}

count_t packed_size(const packed_matrix *matrix) {
    return cells_of(matrix->depth, matrix->bf16) * round_up(matrix->columns, LANES);
}

INLINE vec plain_cells(const packing *job, count_t cell, count_t column) {
    const packed_matrix *matrix = job->matrix;
    count_t left = matrix->columns - column;
    if (!(WITH_BF16 && matrix->bf16)) return load_some(source_row(job, cell) + column, left);
    vec first = load_some(source_row(job, 2 * cell) + column, left), second = {0};
    if (2 * cell + 1 < matrix->depth)
        second = load_some(source_row(job, 2 * cell + 1) + column, left);
    return pair_across(first, second);
}

static void pack_plain(const void *shared, span cells) {
    packed_matrix matrix = *((const packing *)shared)->matrix;
    packing job = *(const packing *)shared; /* copies, which the stores cannot be aliases of */
    job.matrix = &matrix;
    count_t deep = cells_of(matrix.depth, matrix.bf16), panels = panel_count(&matrix);
    for (count_t first = cells.begin; first < cells.end; first += CELLS_AT_ONCE)
        for (count_t panel = 0; panel < panels; panel++) {
            count_t start = panel_start(&matrix, panel), end = panel_start(&matrix, panel + 1);
            float *to = matrix.cells + start * deep + first * (end - start);
            for (count_t cell = first; cell < least(first + CELLS_AT_ONCE, cells.end); cell++)
                for (count_t column = start; column < end; column += LANES, to += LANES)
                    put(job.is_large, to, plain_cells(&job, cell, column));
        }
    if (job.is_large) settle_stores();
}

/* One vector of a panel, from LANES rows of the source. Spare lanes repeat the last row. */
INLINE void pack_columns(const packing *job, int bf16, count_t column, float *to, count_t width) {
    count_t depth = job->matrix->depth, deep = cells_of(depth, bf16);
    int is_large = job->is_large && LANES == 16; /* part of a cache line is slow to stream */
    const float *rows[LANES];
    for (int lane = 0; lane < LANES; lane++)
        rows[lane] = source_row(job, least(column + lane, job->matrix->columns - 1));
    for (count_t cell = 0; cell < deep; cell += LANES) {
        count_t at = cell << bf16;
        vec square[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            const float *from = rows[lane] + at;
            square[lane] = load_some(from, depth - at);
            if (bf16)
                square[lane] = pair_along(square[lane], load_some(from + LANES, depth - at - LANES));
        }
        transpose(square);
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            if (cell + lane < deep) put(is_large, to + (cell + lane) * width, square[lane]);
    }
}

static void pack_transposed(const void *shared, span panels) {
    const packing *job = shared;
    const packed_matrix *matrix = job->matrix;
    for (count_t panel = panels.begin; panel < panels.end; panel++) {
        count_t start = panel_start(matrix, panel), width = panel_start(matrix, panel + 1) - start;
        float *to = matrix->cells + start * cells_of(matrix->depth, matrix->bf16);
        for (count_t at = 0; at < width; at += LANES)
            if (WITH_BF16 && matrix->bf16)
                pack_columns(job, 1, start + at, to + at, width);
            else
                pack_columns(job, 0, start + at, to + at, width);
    }
    if (job->is_large) settle_stores();
}

void pack(count_t threads, const packed_matrix *matrix, const float *source, count_t transposed,
          const int32_t *ids) {
    packing job = {matrix, source, transposed ? matrix->depth : matrix->columns, ids};
    job.is_large = packed_size(matrix) > LARGE_CELLS;
    count_t deep = cells_of(matrix->depth, matrix->bf16);
    if (transposed)
        run_spans(threads, panel_count(matrix), deep * TILE_COLUMNS, pack_transposed, &job);
    else
        run_spans(threads, deep, matrix->columns, pack_plain, &job);
}

void pack_alone(const packed_matrix *matrix, const float *source, count_t stride, count_t transposed,
                const int32_t *ids) {
    packing job = {matrix, source, stride, ids};
    if (transposed)
        pack_transposed(&job, (span){0, panel_count(matrix)});
    else
        pack_plain(&job, (span){0, cells_of(matrix->depth, matrix->bf16)});
}

/* Row n of `out` becomes column ids[n] of a float32 matrix. */
EXPORT void unpack_columns(const packed_matrix *matrix, count_t count, const int32_t *ids, float *out) {
    for (count_t row = 0; row < count; row++) {
        count_t panel = ids[row] / TILE_COLUMNS;
        while (panel_start(matrix, panel + 1) <= ids[row]) panel++;
        count_t start = panel_start(matrix, panel), width = panel_start(matrix, panel + 1) - start;
        const float *from = matrix->cells + start * matrix->depth + ids[row] - start;
        for (count_t at = 0; at < matrix->depth; at++) *out++ = from[at * width];
    }
}
