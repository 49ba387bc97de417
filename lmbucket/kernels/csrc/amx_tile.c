/* A tile's sums on AMX: up to AMX_ROWS rows times one panel.

   AMX multiplies bytes, and no wider integers. With each 16-bit number as 256 high + low, four
   products of bytes give the very sums that the other tiles get, so int16 changes no bit here. */
#include "tile.h"

#if WITH_AMX
#ifndef NATIVE_AMX
_Thread_local amx_register amx_registers[8];
#endif

/* Registers 0 to 2 hold sums, 3 and 4 the left factor, and the rest the right one. */
#define FIRST_RIGHT_REGISTER 5

amx_shapes begin_amx_tiles(count_t rows) { return amx_begin(rows, FIRST_RIGHT_REGISTER); }
void end_amx_tiles(amx_shapes before) { amx_end(before); }

/* Into the second-level cache. Returns where they end. */
INLINE const float *fetch_lines(const float *from, count_t lines) {
    UNROLLED for (count_t line = 0; line < lines; line++)
        __builtin_prefetch(from + line * LINE_WORDS, 0, 2);
    return from + lines * LINE_WORDS;
}

#define BF16_AHEAD (4 * LANES * TILE_COLUMNS) /* words */

static void sum_bf16(const tile *work, tile_sums out) {
    const factors in = work->in;
    const count_t width = in.vectors * LANES;
    AMX_ZERO(0);
    AMX_ZERO(1);
    AMX_ZERO(2);
    for (count_t cell = 0; cell < in.cells; cell += LANES) {
        const float *right = in.panel + cell * width;
        AMX_LOAD(3, in.left + cell, in.row_stride);
        AMX_STREAM(5, right, width);
        AMX_MULTIPLY_ADD(bf16ps, 0, 3, 5);
        if (in.vectors > 1) {
            AMX_STREAM(6, right + LANES, width);
            AMX_MULTIPLY_ADD(bf16ps, 1, 3, 6);
        }
        if (in.vectors > 2) {
            AMX_STREAM(7, right + 2 * LANES, width);
            AMX_MULTIPLY_ADD(bf16ps, 2, 3, 7);
        }
        if (work->is_first_sweep) fetch_lines(right + BF16_AHEAD, width);
        if (work->next_left && cell % (INT16_BLOCK / 2) == 0) prefetch_some(work->next_left);
    }
    AMX_STORE(&out[0][0], TILE_COLUMNS, 0);
    AMX_STORE(&out[0][1], TILE_COLUMNS, 1);
    AMX_STORE(&out[0][2], TILE_COLUMNS, 2);
}

/* What one block of the depth gave for one vector of columns, and has yet to join `out`. */
typedef struct {
    uvec low[AMX_ROWS], mixed[AMX_ROWS], high[AMX_ROWS]; /* by the bytes that were multiplied */
    vec right_scales;
    const float *left_scales;
    count_t vector;
    int is_first;
} byte_sums;

INLINE void add_byte_sums(const byte_sums *from, count_t begin, count_t end, tile_sums out) {
    if (begin == end) return; /* as before the first block, when `from` holds nothing */
    const vec right_scales = from->right_scales;
    const count_t vector = from->vector;
    const float *left_scales = from->left_scales;
    const int is_first = from->is_first;
    for (count_t row = begin; row < end; row++) {
        /* The parts may wrap around, but their total fits. */
        uvec sum = from->low[row] + (from->mixed[row] << 8) + (from->high[row] << 16);
        vec before = is_first ? splat(0) : out[row][vector];
        out[row][vector] = add_scaled_integers(before, (vec)sum, right_scales, left_scales[row]);
    }
}

#define ROWS_PER_STEP (AMX_ROWS * SPLIT_CELLS / (INT16_BLOCK / 2))

static void sum_int16(const tile *work, tile_sums out) {
    const factors in = work->in;
    const count_t width = in.vectors * LANES, block_cells = scaled_cells(FORMAT_INT16);
    /* The vector unit adds one block's sums to `out` while AMX makes the next one's. */
    byte_sums waiting;
    count_t added = in.rows;
    for (count_t first = 0; first < in.cells; first += block_cells) {
        const float *scales = in.panel + width * column_words(FORMAT_INT16, first);
        const count_t cells = min(block_cells, in.cells - first);
        const float *ahead = scales + width * column_words(FORMAT_INT16, block_cells);
        for (count_t vector = 0; vector < in.vectors; vector++) {
            AMX_ZERO(0);
            AMX_ZERO(1);
            AMX_ZERO(2);
            for (count_t cell = 0; cell < cells; cell += SPLIT_CELLS) {
                const float *left = in.left + first + cell;
                const float *right = scales + (1 + cell) * width + vector * LANES;
                AMX_LOAD(3, left, in.row_stride);
                AMX_STREAM(5, right, 2 * width);
                AMX_STREAM(6, right + width, 2 * width);
                AMX_LOAD(4, left + LANES, in.row_stride);
                AMX_MULTIPLY_ADD(buud, 0, 3, 5);
                AMX_MULTIPLY_ADD(busd, 1, 3, 6);
                AMX_MULTIPLY_ADD(bsud, 1, 4, 5);
                AMX_MULTIPLY_ADD(bssd, 2, 4, 6);
                if (work->is_first_sweep) ahead = fetch_lines(ahead, SPLIT_CELLS);
                count_t end = min(in.rows, added + ROWS_PER_STEP);
                add_byte_sums(&waiting, added, end, out);
                added = end;
            }
            add_byte_sums(&waiting, added, in.rows, out);
            AMX_STORE(waiting.low, LANES, 0);
            AMX_STORE(waiting.mixed, LANES, 1);
            AMX_STORE(waiting.high, LANES, 2);
            waiting.right_scales = load(scales + vector * LANES);
            waiting.left_scales = work->left_scales + first / block_cells * LANES;
            waiting.vector = vector;
            waiting.is_first = !first;
            added = 0;
        }
        if (work->next_left) prefetch_some(work->next_left);
    }
    add_byte_sums(&waiting, added, in.rows, out);
}

void sum_on_amx(const tile *work, tile_sums out) {
    if (work->format == FORMAT_INT16_FOR_AMX)
        sum_int16(work, out);
    else
        sum_bf16(work, out);
}
#endif
