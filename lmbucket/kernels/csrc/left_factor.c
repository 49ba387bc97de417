#include "left_factor.h"

#define FETCH_AHEAD 16 /* rows of a transposed factor */
#define FOR_EACH_STRIP UNROLLED for (int number = 0; number < STRIPS; number++)

INLINE vec sum_squares_by_lane(const float *values, count_t count) {
    vec even = {0}, odd = {0};
    count_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        vec first = load(values + at), second = load(values + at + LANES);
        even = vec_fma(first, first, even);
        odd = vec_fma(second, second, odd);
    }
    if (at < count) {
        vec first = load_up_to(values + at, count - at);
        vec second = load_up_to(values + at + LANES, count - at - LANES);
        even = vec_fma(first, first, even);
        odd = vec_fma(second, second, odd);
    }
    return even + odd;
}

/* Lane n of the result is the sum of the lanes of rows[n], by the same steps for every n. */
INLINE vec lane_sums(vec rows[LANES]) {
    UNROLLED for (int count = LANES / 2; count >= 1; count /= 2)
        UNROLLED for (int row = 0; row < count; row++) {
            vec a = rows[2 * row], b = rows[2 * row + 1];
            rows[row] = SHUFFLE(a, b, EVEN_LANE) + SHUFFLE(a, b, ODD_LANE);
        }
    return rows[0];
}

INLINE vec pair_values(int arithmetic, vec first, vec second, vec factor) {
    if (arithmetic == FORMAT_BF16) return pair_along(first, second);
    return integers_along(nearest_integers(first, factor), nearest_integers(second, factor));
}

INLINE void pair_row(int arithmetic, const float *values, count_t count, vec factor, float *out) {
    count_t at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES, out += LANES)
        store(out, pair_values(arithmetic, load(values + at), load(values + at + LANES), factor));
    if (at < count) {
        vec first = load_up_to(values + at, count - at);
        vec second = load_up_to(values + at + LANES, count - at - LANES);
        store(out, pair_values(arithmetic, first, second, factor));
    }
}

void pair_rows(const product *work, span rows, span cells, paired_rows *out) {
    const count_t stride = work->left_stride, count = rows.end - rows.begin;
    const count_t depth = min(2 * cells.end, work->right->depth) - 2 * cells.begin;
    const float *left = work->left + rows.begin * stride + 2 * cells.begin;
    if (WITH_BF16 && arithmetic_of(work->right->format) == FORMAT_BF16) {
        for (count_t row = 0; row < count; row++)
            pair_row(FORMAT_BF16, left + row * stride, depth, splat(1), out->cells[row]);
        return;
    }
    for (count_t first = 0; first < depth; first += INT16_BLOCK) {
        count_t values = min(INT16_BLOCK, depth - first);
        vec squares[LANES] = {{0}};
        UNROLLED for (int row = 0; row < MAX_TILE_ROWS; row++)
            if (row < count)
                squares[row] = sum_squares_by_lane(left + row * stride + first, values);
        vec scales = scale_for_norm(lane_sums(squares), LEFT_NORM), factors = 1 / scales;
        out->scales[first / INT16_BLOCK] = scales;
        for (count_t row = 0; row < count; row++)
            pair_row(FORMAT_INT16, left + row * stride + first, values, splat(factors[row]),
                     &out->cells[row][first / 2]);
    }
}

/* Some rows of a transposed factor. */
typedef struct {
    const float *left, *depth_scales;
    count_t stride, depth, rows;
} transposed_rows;

/* One strip's values at a depth, or zeros past the last. They are added to `sum`. */
INLINE vec read_strip(transposed_rows from, int number, count_t at, vec *sum) {
    if (at == from.depth) return splat(0);
    const float *first = from.left + at * from.stride + number * STRIP_ROWS;
    __builtin_prefetch(first + FETCH_AHEAD * from.stride + LANES - 1);
    vec values = load_up_to(first, from.rows - number * STRIP_ROWS);
    if (from.depth_scales) values *= from.depth_scales[at];
    *sum += values;
    return values;
}

INLINE void gather_floats(int arithmetic, transposed_rows from, span cells, vec *sums, strip *out) {
    for (count_t cell = cells.begin; cell < cells.end; cell++) FOR_EACH_STRIP {
        vec values = read_strip(from, number, cell * values_in_cell(arithmetic), &sums[number]);
        if (arithmetic == FORMAT_BF16)
            values = pair_across(values, read_strip(from, number, 2 * cell + 1, &sums[number]));
        out[number].cells[cell - cells.begin] = values;
    }
}

INLINE void gather_integers(transposed_rows from, span cells, vec *sums, strip *out) {
    for (count_t first = 0; first < cells.end - cells.begin; first += INT16_BLOCK / 2) {
        count_t count = min(INT16_BLOCK / 2, cells.end - cells.begin - first);
        vec values[INT16_BLOCK][STRIPS], squares[STRIPS] = {{0}}, factors[STRIPS];
        for (count_t at = 0; at < 2 * count; at++) FOR_EACH_STRIP {
            vec value = read_strip(from, number, 2 * (cells.begin + first) + at, &sums[number]);
            values[at][number] = value;
            squares[number] = vec_fma(value, value, squares[number]);
        }
        FOR_EACH_STRIP {
            vec scales = scale_for_norm(squares[number], LEFT_NORM);
            out[number].scales[2 * first / INT16_BLOCK] = scales;
            factors[number] = 1 / scales;
        }
        /* Backward, since the last values are still in the first-level cache. */
        for (count_t cell = count - 1; cell >= 0; cell--) FOR_EACH_STRIP
            out[number].cells[first + cell] =
                integers_across(nearest_integers(values[2 * cell][number], factors[number]),
                                nearest_integers(values[2 * cell + 1][number], factors[number]));
    }
}

void gather_strips(const product *work, span rows, span cells, float *row_sums, strip *out) {
    transposed_rows from = {work->left + rows.begin, work->depth_scales, work->left_stride,
                            work->right->depth, rows.end - rows.begin};
    int arithmetic = arithmetic_of(work->right->format);
    vec sums[STRIPS] = {{0}};
    if (arithmetic == FORMAT_INT16)
        gather_integers(from, cells, sums, out);
    else if (WITH_BF16 && arithmetic == FORMAT_BF16)
        gather_floats(FORMAT_BF16, from, cells, sums, out);
    else
        gather_floats(FORMAT_FLOAT32, from, cells, sums, out);
    if (row_sums) FOR_EACH_STRIP {
        count_t at = number * STRIP_ROWS;
        add_up_to(row_sums + at, sums[number], min(STRIP_ROWS, from.rows - at));
    }
}

void transpose_strip(const strip *from, count_t cells, paired_rows *out) {
    for (count_t first = 0; first < cells; first += LANES) {
        vec square[LANES];
        UNROLLED for (int cell = 0; cell < LANES; cell++)
            square[cell] = first + cell < cells ? from->cells[first + cell] : splat(0);
        transpose(square);
        UNROLLED for (int row = 0; row < MAX_TILE_ROWS; row++)
            store(&out->cells[row][first], square[row]);
    }
}

void split_rows(paired_rows *paired, count_t rows, count_t cells) {
    for (count_t row = 0; row < rows; row++)
        for (count_t first = 0; first < cells; first += SPLIT_CELLS) {
            float *step = &paired->cells[row][first];
            vec early = load(step), late = load(step + LANES);
            vec even = SHUFFLE(early, late, EVEN_LANE), odd = SHUFFLE(early, late, ODD_LANE);
            store(step, low_bytes(even, odd));
            store(step + LANES, high_bytes(even, odd));
        }
}
