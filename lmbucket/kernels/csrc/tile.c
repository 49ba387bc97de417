/* One tile, written once and compiled for each format and size, so that its loops unroll into
   registers. */
#include "finish.h"

#define FOR_TILE_ROWS UNROLLED for (int row = 0; row < shape.rows; row++)
#define FOR_TILE_VECTORS UNROLLED for (int vector = 0; vector < shape.vectors; vector++)
#define FETCH_AHEAD 512 /* words of the panel */

/* What the compiler knows of a tile. */
typedef struct {
    int format, vnni, rows, vectors;
} tile_shape;

/* As bits, since a pair of 16-bit numbers may spell a denormal, which arithmetic would flush. */
INLINE vec splat_cell(const float *from) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    return (vec)(bits + (uvec){0});
}

/* `sums` gain one cell of the depth. */
INLINE void add_cell(tile_shape shape, const float *left, count_t row_stride, const float *panel,
                     int is_odd, tile_sums sums) {
    const count_t step = vector_words(shape.format);
    vec right[TILE_VECTORS];
    FOR_TILE_VECTORS {
        right[vector] =
            load_panel_cells(shape.format, panel + vector * step, shape.vectors * step, is_odd);
        if (vector * step % LINE_WORDS == 0)
            __builtin_prefetch(panel + FETCH_AHEAD + vector * step);
    }
    FOR_TILE_ROWS {
        vec value = splat_cell(left + row * row_stride);
        FOR_TILE_VECTORS sums[row][vector] =
            multiply_add(shape.format, shape.vnni, sums[row][vector], value, right[vector]);
    }
}

INLINE void sum_rows(tile_shape shape, const factors *in, tile_sums out) {
    const count_t step = shape.vectors * vector_words(shape.format);
    const count_t row_stride = in->row_stride, depth_stride = in->depth_stride;
    const float *left = in->left, *panel = in->panel, *end = panel + in->cells * step;
    tile_sums sums;
    FOR_TILE_ROWS FOR_TILE_VECTORS sums[row][vector] = splat(0);
    if (is_split(shape.format)) {
        for (; panel < end; panel += 2 * step, left += 2 * depth_stride) {
            add_cell(shape, left, row_stride, panel, 0, sums);
            add_cell(shape, left + depth_stride, row_stride, panel + step, 1, sums);
        }
    } else if (arithmetic_of(shape.format) == FORMAT_INT16) { /* unrolled, these would spill */
        for (; panel < end; panel += step, left += depth_stride)
            add_cell(shape, left, row_stride, panel, 0, sums);
    } else {
#pragma GCC unroll 4
        for (; panel < end; panel += step, left += depth_stride)
            add_cell(shape, left, row_stride, panel, 0, sums);
    }
    FOR_TILE_ROWS FOR_TILE_VECTORS out[row][vector] = sums[row][vector];
}

/* As `add_cell`, where each row of `sums` is another panel. */
INLINE void add_cell_of_panels(tile_shape shape, const factors *in, count_t cell, int is_odd,
                               tile_sums sums) {
    const count_t step = vector_words(shape.format);
    vec value = splat_cell(in->left + cell * in->depth_stride);
    const float *panel = in->panel + cell * shape.vectors * step;
    FOR_TILE_ROWS FOR_TILE_VECTORS {
        const float *from = panel + row * in->panel_stride + vector * step;
        if (vector * step % LINE_WORDS == 0) __builtin_prefetch(from + FETCH_AHEAD / 4);
        vec right = load_panel_cells(shape.format, from, shape.vectors * step, is_odd);
        sums[row][vector] = multiply_add(shape.format, shape.vnni, sums[row][vector], value, right);
    }
}

INLINE void sum_panels(tile_shape shape, const factors *in, tile_sums out) {
    tile_sums sums;
    FOR_TILE_ROWS FOR_TILE_VECTORS sums[row][vector] = splat(0);
    for (count_t cell = 0; cell < in->cells; cell++) {
        add_cell_of_panels(shape, in, cell, 0, sums);
        if (is_split(shape.format)) add_cell_of_panels(shape, in, ++cell, 1, sums);
    }
    FOR_TILE_ROWS FOR_TILE_VECTORS out[row][vector] = sums[row][vector];
}

/* These two turn the sizes into constants. */
INLINE void sum_by_vectors(int format, int vnni, int rows, const factors *in, tile_sums out) {
    if (rows > TILE_ROWS) return;
    if (in->vectors == TILE_VECTORS)
        sum_rows((tile_shape){format, vnni, rows, TILE_VECTORS}, in, out);
    else if (in->vectors == 1 || TILE_VECTORS == 2)
        sum_rows((tile_shape){format, vnni, rows, 1}, in, out);
    else
        sum_rows((tile_shape){format, vnni, rows, 2}, in, out);
}

INLINE void sum_by_rows(int format, int vnni, const factors *in, tile_sums out) {
    if (in->panel_stride)
        return sum_panels((tile_shape){format, vnni, ROW_PANELS, TILE_VECTORS}, in, out);
    switch (in->rows) {
    case 1: return sum_by_vectors(format, vnni, 1, in, out);
    case 2: return sum_by_vectors(format, vnni, 2, in, out);
    case 3: return sum_by_vectors(format, vnni, 3, in, out);
    case 4: return sum_by_vectors(format, vnni, 4, in, out);
    case 5: return sum_by_vectors(format, vnni, 5, in, out);
    case 6: return sum_by_vectors(format, vnni, 6, in, out);
    case 7: return sum_by_vectors(format, vnni, 7, in, out);
    case 8: return sum_by_vectors(format, vnni, 8, in, out);
    }
}

/* `out` becomes the sums of products: floats, or for an integer format 32-bit integers. */
typedef void sum_function(const factors *in, tile_sums out);
#define DEFINE_SUM(name, format, vnni) \
    static void name(const factors *in, tile_sums out) { sum_by_rows(format, vnni, in, out); }

DEFINE_SUM(sum_float32, FORMAT_FLOAT32, 0)
DEFINE_SUM(sum_int16, FORMAT_INT16, 0)
DEFINE_SUM(sum_int8, FORMAT_INT8, 0)
DEFINE_SUM(sum_from_bf16, FORMAT_FLOAT32_IN_BF16, 0)
DEFINE_SUM(sum_from_float16, FORMAT_FLOAT32_IN_FLOAT16, 0)
#if WITH_BF16
DEFINE_SUM(sum_bf16, FORMAT_BF16, 0)
#endif
#ifdef VNNI_INSTRUCTION
DEFINE_SUM(sum_int16_by_vnni, FORMAT_INT16, 1)
DEFINE_SUM(sum_int8_by_vnni, FORMAT_INT8, 1)
#endif
#if WITH_AMX
DEFINE_SUM(sum_split_int16, FORMAT_INT16_FOR_AMX, 1)
#endif

static sum_function *sum_by_format[] = {
    [FORMAT_FLOAT32] = sum_float32,
#if WITH_BF16
    [FORMAT_BF16] = sum_bf16,
#endif
    [FORMAT_INT16] = sum_int16,
    [FORMAT_INT8] = sum_int8,
    [FORMAT_FLOAT32_IN_BF16] = sum_from_bf16,
    [FORMAT_FLOAT32_IN_FLOAT16] = sum_from_float16,
#if WITH_AMX
    [FORMAT_INT16_FOR_AMX] = sum_split_int16,
#endif
};

count_t use_vnni(count_t wanted) {
#ifdef VNNI_INSTRUCTION
    int used = wanted && cpu_has_vnni();
    sum_by_format[FORMAT_INT16] = used ? sum_int16_by_vnni : sum_int16;
    sum_by_format[FORMAT_INT8] = used ? sum_int8_by_vnni : sum_int8;
    return used;
#else
    return 0;
#endif
}

__attribute__((constructor)) static void choose_instructions(void) { use_vnni(1); }

/* `out` gains a block's exact sums, times the scales that begin it. Each row has the left scale
   after the one before it, unless the rows are panels. */
INLINE void add_scaled(int vectors, const factors *block, const float *left_scales, int is_first,
                       const tile_sums sums, tile_sums out) {
    const count_t rows = block->rows, panel_stride = block->panel_stride;
    const float *right_scales = block->panel - vectors * LANES;
    for (count_t row = 0; row < rows; row++, right_scales += panel_stride) {
        float left_scale = left_scales[panel_stride ? 0 : row];
        UNROLLED for (int vector = 0; vector < vectors; vector++) {
            vec before = is_first ? splat(0) : out[row][vector];
            out[row][vector] = add_scaled_integers(before, sums[row][vector],
                                                   load(right_scales + vector * LANES), left_scale);
        }
    }
}

static void sum_blocks(const tile *work, tile_sums out) {
    factors block = work->in;
    const count_t block_cells = scaled_cells(work->format);
    for (count_t first = 0; first < work->in.cells; first += block_cells) {
        tile_sums sums;
        block.cells = min(block_cells, work->in.cells - first);
        block.panel += block.vectors * LANES; /* past the scales */
        if (work->next_left) prefetch_some(work->next_left);
        sum_by_format[work->format](&block, sums);
        const float *left_scales = work->left_scales + first / scaled_cells(FORMAT_INT16) * LANES;
        if (block.vectors == TILE_VECTORS)
            add_scaled(TILE_VECTORS, &block, left_scales, !first, sums, out);
        else
            add_scaled(block.vectors, &block, left_scales, !first, sums, out);
        block.left += block.cells * block.depth_stride;
        block.panel += block.cells * block.vectors * vector_words(work->format);
    }
}

INLINE void sum_tile(const tile *work, tile_sums out) {
    if (!work->in.cells)
        memset(out, 0, sizeof(tile_sums));
    else if (runs_on_amx(work->format, work->in.rows))
        sum_on_amx(work, out);
    else if (arithmetic_of(work->format) == FORMAT_INT16)
        sum_blocks(work, out);
    else
        sum_by_format[work->format](&work->in, out);
}

INLINE void prefetch_results(const tile *work, count_t rows) {
    const float *out = work->out + LANES - 1;
    for (count_t row = 0; row < rows; row++, out += work->out_stride)
        UNROLLED for (int vector = 0; vector < TILE_VECTORS; vector++)
            __builtin_prefetch(out + vector * LANES, 1);
}

/* The commonest tile is finished in its registers, which gains a few percent at small depths. */
INLINE void run_full_float32_tile(const tile *work, int activation) {
    const tile_shape shape = {FORMAT_FLOAT32, 0, TILE_ROWS, TILE_VECTORS};
    tile_sums sums;
    prefetch_results(work, TILE_ROWS);
    sum_rows(shape, &work->in, sums);
    const tile copy = *work;
    FOR_TILE_ROWS finish_row(&copy, activation, TILE_VECTORS, LANES, row, sums[row]);
}

void run_tile(const tile *work) {
    if (work->format == FORMAT_FLOAT32 && work->in.rows == TILE_ROWS &&
        work->columns == TILE_COLUMNS) {
        if (work->activation == ACTIVATION_EXPONENTIAL)
            return run_full_float32_tile(work, ACTIVATION_EXPONENTIAL);
        if (work->activation != ACTIVATION_TANH)
            return run_full_float32_tile(work, ACTIVATION_IDENTITY);
    }
    tile_sums sums;
    prefetch_results(work, work->in.rows);
    sum_tile(work, sums);
    finish_tile(work, sums);
}

void run_row_tiles(const tile *first, count_t panel_stride) {
    tile_sums sums;
    tile work = *first;
    work.in.rows = ROW_PANELS;
    work.in.panel_stride = panel_stride;
    sum_tile(&work, sums);
    work.in.rows = 1;
    for (int panel = 0; panel < ROW_PANELS; panel++) {
        finish_tile(&work, &sums[panel]);
        work.out += TILE_COLUMNS;
        if (work.bias) work.bias += TILE_COLUMNS;
    }
}
