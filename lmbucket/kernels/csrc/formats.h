/* How a packed matrix is stored, and in which arithmetic it is multiplied.

   A *cell* is 32 bits of a factor, as a register holds them: one float32, or two 16-bit numbers
   that are neighbours in depth. A *narrow* format keeps a cell in 16 bits, and widens it as it is
   loaded. An integer format begins each block of a column with the block's scale. */
#pragma once

#include "bf16.h"
#include "halves.h"
#include "int16.h"

/* The first three are also the kinds of arithmetic. */
enum { FLOAT32, BF16, INT16, INT8, FLOAT32_IN_BF16, FLOAT32_IN_FLOAT16 };

INLINE int arithmetic_of(int format) {
    if (format == FLOAT32_IN_BF16 || format == FLOAT32_IN_FLOAT16) return FLOAT32;
    return format == INT8 ? INT16 : format;
}

INLINE int is_narrow(int format) { return format != arithmetic_of(format); }
INLINE count_t values_in_cell(int format) { return arithmetic_of(format) == FLOAT32 ? 1 : 2; }
INLINE count_t cells_of(int format, count_t depth) {
    return values_in_cell(format) == 2 ? (depth + 1) / 2 : depth;
}

/* The cells that share a scale, in an integer format. */
INLINE count_t scaled_cells(int format) { return (format == INT8 ? INT8_BLOCK : INT16_BLOCK) / 2; }

/* The 32-bit words that the first `cells` of a column take up. */
INLINE count_t column_words(int format, count_t cells) {
    count_t words = is_narrow(format) ? (cells + 1) / 2 : cells;
    if (arithmetic_of(format) == INT16) words += parts_of(cells, scaled_cells(format));
    return words;
}

/* The words that one vector of cells takes up. */
INLINE count_t vector_words(int format) { return is_narrow(format) ? LANES / 2 : LANES; }

INLINE vec load_cells(int format, const float *from) {
    switch (format) {
    case INT8: return load_bytes(from);
    case FLOAT32_IN_BF16: return load_bfloat16(from);
    case FLOAT32_IN_FLOAT16: return load_float16(from);
    default: return load(from);
    }
}

INLINE void store_narrow_cells(int format, float *to, vec cells) {
    switch (format) {
    case INT8: return store_bytes(to, cells);
    case FLOAT32_IN_BF16: return store_bfloat16(to, cells);
    case FLOAT32_IN_FLOAT16: return store_float16(to, cells);
    }
}

/* `sum` gains the products of two vectors of cells. */
INLINE vec multiply_add(int format, int vnni, vec sum, vec a, vec b) {
    if (arithmetic_of(format) == INT16) return add_integer_products(vnni, sum, a, b);
    return format == BF16 ? add_pair_products(sum, a, b) : sum + a * b;
}
