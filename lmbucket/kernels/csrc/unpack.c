/* Reads columns back out of a packed matrix, for a model whose output layer is its embedding. */
#include "product.h"

/* One of the 2 LANES numbers in a vector of pairs. */
INLINE float half_of(int format, vec cells, count_t number) {
    int16_t bits = ((short_vec)cells)[number];
    if (arithmetic_of(format) == FORMAT_INT16) return bits;
    return ((vec)(uvec){(uint32_t)bits << 16})[0];
}

/* `column` counts from the start of a panel that is `width` wide. */
INLINE void unpack_column(int format, const float *panel, count_t width, count_t column,
                          count_t depth, float *out) {
    const count_t vector_at = column / LANES * vector_words(format), lane = column % LANES;
    float scale = 1;
    for (count_t cell = 0; cell < cells_of(format, depth); cell++) {
        if (arithmetic_of(format) == FORMAT_INT16 && cell % scaled_cells(format) == 0) {
            scale = panel[column];
            panel += width;
        }
        vec cells = load_panel_cells(format, panel + vector_at, width, cell % 2);
        panel += width / LANES * vector_words(format);
        if (arithmetic_of(format) == FORMAT_FLOAT32) {
            out[cell] = cells[lane];
            continue;
        }
        out[2 * cell] = half_of(format, cells, 2 * lane) * scale;
        if (2 * cell + 1 < depth) out[2 * cell + 1] = half_of(format, cells, 2 * lane + 1) * scale;
    }
}

void unpack_columns(const packed_matrix *matrix, count_t count, const int32_t *ids, float *out) {
    for (count_t row = 0; row < count; row++, out += matrix->depth) {
        count_t panel = ids[row] / TILE_COLUMNS;
        while (panel_start(matrix, panel + 1) <= ids[row]) panel++;
        count_t start = panel_start(matrix, panel), width = panel_start(matrix, panel + 1) - start;
        const float *from = panel_at(matrix, start, width, 0);
        if (matrix->format == FORMAT_FLOAT32) /* as a constant, since it is the usual one */
            unpack_column(FORMAT_FLOAT32, from, width, ids[row] - start, matrix->depth, out);
        else
            unpack_column(matrix->format, from, width, ids[row] - start, matrix->depth, out);
    }
}
