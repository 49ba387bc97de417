/* Lays a product's right factor out in panels. */
#include "product.h"

#define LARGE_CELLS (1 << 19)
#define CELLS_AT_ONCE 16 /* rows of the source that stay in cache while each panel takes its part */

typedef struct {
    const packed_matrix *matrix;
    const float *source;
    count_t stride;
    const int32_t *ids;
    int transposed;
    int is_large; /* so that it would leave the cache before it is read */
} pack_job;

INLINE void put(int is_large, float *to, vec cells) {
    if (is_large)
        store_streaming(to, cells);
    else
        store(to, cells);
}

INLINE const float *source_row(const pack_job *job, count_t row) {
    return job->source + (job->ids ? job->ids[row] : row) * job->stride;
}

count_t packed_size(const packed_matrix *matrix) {
    return column_words(matrix->format, depth_cells(matrix)) * round_up(matrix->columns, LANES);
}

INLINE int is_bf16(const packed_matrix *matrix) {
    return WITH_BF16 && arithmetic_of(matrix->format) == FORMAT_BF16;
}

INLINE count_t stored_cells(const packed_matrix *matrix) {
    return padded_cells(matrix->format, depth_cells(matrix));
}

INLINE vec plain_cells(const pack_job *job, count_t cell, count_t column) {
    const packed_matrix *matrix = job->matrix;
    count_t remaining = matrix->columns - column;
    if (!is_bf16(matrix)) return load_up_to(source_row(job, cell) + column, remaining);
    if (2 * cell >= matrix->depth) return splat(0);
    vec first = load_up_to(source_row(job, 2 * cell) + column, remaining), second = {0};
    if (2 * cell + 1 < matrix->depth)
        second = load_up_to(source_row(job, 2 * cell + 1) + column, remaining);
    return pair_across(first, second);
}

static void pack_plain(const void *shared, span cells) {
    packed_matrix matrix = *((const pack_job *)shared)->matrix;
    pack_job job = *(const pack_job *)shared; /* copies, which the stores cannot be aliases of */
    job.matrix = &matrix;
    count_t cell_count = stored_cells(&matrix), panels = panel_count(&matrix);
    for (count_t first = cells.begin; first < cells.end; first += CELLS_AT_ONCE)
        for (count_t panel = 0; panel < panels; panel++) {
            count_t start = panel_start(&matrix, panel), end = panel_start(&matrix, panel + 1);
            float *to = matrix.cells + start * cell_count + first * (end - start);
            for (count_t cell = first; cell < min(first + CELLS_AT_ONCE, cells.end); cell++)
                for (count_t column = start; column < end; column += LANES, to += LANES)
                    put(job.is_large, to, plain_cells(&job, cell, column));
        }
    if (job.is_large) store_fence();
}

/* One vector of a panel, from LANES rows of the source. Spare lanes repeat the last row. */
INLINE void pack_columns(const pack_job *job, int bf16, count_t column, float *to, count_t width) {
    count_t depth = job->matrix->depth, cell_count = stored_cells(job->matrix);
    int is_large = job->is_large && LANES == 16; /* part of a cache line is slow to stream */
    const float *rows[LANES];
    for (int lane = 0; lane < LANES; lane++)
        rows[lane] = source_row(job, min(column + lane, job->matrix->columns - 1));
    for (count_t cell = 0; cell < cell_count; cell += LANES) {
        count_t at = cell << bf16;
        vec square[LANES];
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            const float *from = rows[lane] + at;
            square[lane] = load_up_to(from, depth - at);
            if (bf16)
                square[lane] = pair_along(square[lane], load_up_to(from + LANES,
                                                                   depth - at - LANES));
        }
        transpose(square);
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            if (cell + lane < cell_count) put(is_large, to + (cell + lane) * width, square[lane]);
    }
}

static void pack_transposed(const void *shared, span panels) {
    const pack_job *job = shared;
    const packed_matrix *matrix = job->matrix;
    for (count_t panel = panels.begin; panel < panels.end; panel++) {
        count_t start = panel_start(matrix, panel), width = panel_start(matrix, panel + 1) - start;
        float *to = matrix->cells + start * stored_cells(matrix);
        for (count_t at = 0; at < width; at += LANES)
            if (is_bf16(matrix))
                pack_columns(job, 1, start + at, to + at, width);
            else
                pack_columns(job, 0, start + at, to + at, width);
    }
    if (job->is_large) store_fence();
}

INLINE vec rounded_cells(const vec values[2], vec factor) {
    return integers_across(nearest_integers(values[0], factor),
                           nearest_integers(values[1], factor));
}

/* Rounds a block of LANES columns, as `read_columns` gives it, and stores its scales at `scales`
   and its cells from `cells` on. `width` is the panel's. */
INLINE void put_integers(int format, const vec *values, count_t count, int is_large, float *scales,
                         float *cells, count_t width) {
    vec squares[2] = {{0}}, peaks[2] = {{0}};
    for (count_t at = 0; at < count; at += 2) UNROLLED for (int half = 0; half < 2; half++) {
        vec value = values[at + half];
        squares[half] = vec_fma(value, value, squares[half]);
        peaks[half] = vec_max(peaks[half], (vec)((uvec)value & INT32_MAX));
    }
    float largest = format == FORMAT_INT8 ? INT8_MAX : INT16_MAX;
    vec by_peak = vec_max(peaks[0], peaks[1]) / largest;
    vec scale = vec_max(by_peak, scale_for_norm(squares[0] + squares[1], RIGHT_NORM));
    vec factor = 1 / scale;
    put(is_large, scales, scale);
    if (is_split(format)) {
        for (count_t at = 0; at < count; at += 4, cells += 2 * width) {
            vec even = rounded_cells(values + at, factor);
            vec odd = rounded_cells(values + at + 2, factor);
            put(is_large, cells, low_bytes(even, odd));
            put(is_large, cells + width, high_bytes(even, odd));
        }
        return;
    }
    for (count_t at = 0; at < count; at += 2, cells += width / LANES * vector_words(format))
        if (is_narrow(format))
            store_narrow_cells(format, cells, rounded_cells(values + at, factor));
        else
            put(is_large, cells, rounded_cells(values + at, factor));
}

/* `values` become LANES columns over `count` of the depth, and then the zeros that the format
   stores. Returns how many there are in all. */
static count_t read_columns(const pack_job *job, count_t column, count_t first, count_t count,
                            vec *values) {
    const packed_matrix *matrix = job->matrix;
    if (job->transposed) {
        const float *rows[LANES];
        for (int lane = 0; lane < LANES; lane++)
            rows[lane] = source_row(job, min(column + lane, matrix->columns - 1)) + first;
        for (count_t at = 0; at < count; at += LANES) {
            vec square[LANES];
            UNROLLED for (int lane = 0; lane < LANES; lane++) {
                square[lane] = load_up_to(rows[lane] + at, count - at);
                __builtin_prefetch(rows[lane] + at + LANES * job->stride, 0, 2);
            }
            transpose(square);
            UNROLLED for (int lane = 0; lane < LANES; lane++) values[at + lane] = square[lane];
        }
    } else {
        for (count_t at = 0; at < count; at++) {
            const float *from = source_row(job, first + at) + column;
            values[at] = load_up_to(from, matrix->columns - column);
            __builtin_prefetch(from + 2 * LANES, 0, 2);
        }
    }
    const int format = matrix->format;
    count_t padded = padded_cells(format, cells_of(format, count)) * values_in_cell(format);
    for (count_t at = count; at < padded; at++) values[at] = splat(0);
    return padded;
}

/* For the integer and narrow formats. An item is one block of the depth in one panel, and they are
   numbered in the order that the source lies in. */
static void pack_blocks(const void *shared, span items) {
    const pack_job *job = shared;
    const packed_matrix *matrix = job->matrix;
    const int format = matrix->format;
    const count_t panels = panel_count(matrix);
    const count_t blocks = ceil_div(matrix->depth, block_depth(format));
    int is_large = job->is_large && LANES == 16; /* part of a cache line is slow to stream */
    for (count_t item = items.begin; item < items.end; item++) {
        count_t panel = job->transposed ? item / blocks : item % panels;
        count_t first = (job->transposed ? item % blocks : item / panels) * block_depth(format);
        count_t count = min(block_depth(format), matrix->depth - first);
        count_t start = panel_start(matrix, panel), width = panel_start(matrix, panel + 1) - start;
        float *to = panel_at(matrix, start, width, cells_of(format, first));
        for (count_t at = 0; at < width; at += LANES) {
            vec values[INT16_BLOCK];
            count_t padded = read_columns(job, start + at, first, count, values);
            float *scales = to + at, *cells = to + width + at / LANES * vector_words(format);
            if (is_split(format))
                put_integers(FORMAT_INT16_FOR_AMX, values, padded, is_large, scales, cells, width);
            else if (format == FORMAT_INT16)
                put_integers(FORMAT_INT16, values, padded, is_large, scales, cells, width);
            else if (format == FORMAT_INT8)
                put_integers(FORMAT_INT8, values, padded, 0, scales, cells, width);
            else
                for (count_t cell = 0; cell < count; cell++)
                    store_narrow_cells(format, to + (cell * width + at) / 2, values[cell]);
        }
    }
    if (is_large) store_fence();
}

void pack(count_t threads, const packed_matrix *matrix, const float *source, count_t transposed,
          const int32_t *ids) {
    pack_job job = {matrix, source, transposed ? matrix->depth : matrix->columns, ids, transposed};
    job.is_large = packed_size(matrix) > LARGE_CELLS;
    count_t cell_count = stored_cells(matrix);
    count_t block = min(matrix->depth, block_depth(matrix->format));
    count_t blocks = ceil_div(matrix->depth, block_depth(matrix->format));
    if (matrix->format != FORMAT_FLOAT32 && !is_bf16(matrix))
        run_spans(threads, panel_count(matrix) * blocks, block * TILE_COLUMNS, pack_blocks, &job);
    else if (transposed)
        run_spans(threads, panel_count(matrix), cell_count * TILE_COLUMNS, pack_transposed, &job);
    else
        run_spans(threads, cell_count, matrix->columns, pack_plain, &job);
}

void pack_serial(const packed_matrix *matrix, const float *source, count_t stride,
                 count_t transposed, const int32_t *ids) {
    pack_job job = {matrix, source, stride, ids};
    if (transposed)
        pack_transposed(&job, (span){0, panel_count(matrix)});
    else
        pack_plain(&job, (span){0, depth_cells(matrix)});
}

count_t holds_exactly(count_t format, const float *values, count_t count) {
    for (count_t at = 0; at < count; at += LANES) {
        float stored[LANES];
        vec original = load_up_to(values + at, count - at);
        store_narrow_cells(format, stored, original);
        vec restored = load_cells(format, stored);
        if (memcmp(&original, &restored, sizeof original)) return 0;
    }
    return 1;
}
