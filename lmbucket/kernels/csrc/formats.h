/* How a packed matrix is stored, and in which arithmetic it is multiplied.

   A *cell* is 32 bits of a factor, as a register holds them: one float32, or two 16-bit numbers
   that are neighbours in depth. A *narrow* format keeps a cell in 16 bits, and widens it as it is
   loaded. An integer format begins each block of a column with the block's scale.

   A format for AMX fills its columns up with zeros, to a whole number of AMX's steps. In int16 its
   cells are also *split*: of two neighbours, the first holds the low bytes of their four numbers,
   and the second the high bytes. */
#pragma once

#include "amx.h"
#include "bf16.h"
#include "halves.h"
#include "int16.h"

/* The arithmetic is named by a format too: FORMAT_FLOAT32, FORMAT_BF16 or FORMAT_INT16. */
INLINE int arithmetic_of(int format) {
    switch (format) {
    case FORMAT_FLOAT32_IN_BF16:
    case FORMAT_FLOAT32_IN_FLOAT16: return FORMAT_FLOAT32;
    case FORMAT_BF16_FOR_AMX: return FORMAT_BF16;
    case FORMAT_INT8:
    case FORMAT_INT16_FOR_AMX: return FORMAT_INT16;
    default: return format;
    }
}

INLINE int is_split(int format) { return WITH_AMX && format == FORMAT_INT16_FOR_AMX; }
INLINE int is_for_amx(int format) {
    return is_split(format) || (WITH_AMX && format == FORMAT_BF16_FOR_AMX);
}
INLINE int is_narrow(int format) { return format != arithmetic_of(format) && !is_for_amx(format); }

INLINE count_t values_in_cell(int format) {
    return arithmetic_of(format) == FORMAT_FLOAT32 ? 1 : 2;
}

INLINE count_t cells_of(int format, count_t depth) {
    return values_in_cell(format) == 2 ? (depth + 1) / 2 : depth;
}

/* The values that are packed as one block. In an integer format they share a scale. */
INLINE count_t block_depth(int format) { return format == FORMAT_INT8 ? INT8_BLOCK : INT16_BLOCK; }
INLINE count_t scaled_cells(int format) { return block_depth(format) / 2; }

#define SPLIT_CELLS (2 * LANES) /* in one of AMX's steps */

/* With the zeros that follow them. */
INLINE count_t padded_cells(int format, count_t cells) {
    if (is_split(format)) return round_up(cells, SPLIT_CELLS);
    return is_for_amx(format) ? round_up(cells, LANES) : cells;
}

/* The 32-bit words that the first `cells` of a column take up. */
INLINE count_t column_words(int format, count_t cells) {
    count_t words = is_narrow(format) ? (cells + 1) / 2 : padded_cells(format, cells);
    if (arithmetic_of(format) == FORMAT_INT16) words += ceil_div(cells, scaled_cells(format));
    return words;
}

/* The words that one vector of cells takes up. */
INLINE count_t vector_words(int format) { return is_narrow(format) ? LANES / 2 : LANES; }

INLINE vec load_cells(int format, const float *from) {
    switch (format) {
    case FORMAT_INT8: return load_bytes(from);
    case FORMAT_FLOAT32_IN_BF16: return load_bfloat16(from);
    case FORMAT_FLOAT32_IN_FLOAT16: return load_float16(from);
    default: return load(from);
    }
}

/* The same for any format, in a panel whose cells lie `step` words apart. */
INLINE vec load_panel_cells(int format, const float *from, count_t step, int is_odd_cell) {
    if (!is_split(format)) return load_cells(format, from);
    if (is_odd_cell) return high_bytes(load(from - step), load(from));
    return low_bytes(load(from), load(from + step));
}

INLINE void store_narrow_cells(int format, float *to, vec cells) {
    switch (format) {
    case FORMAT_INT8: return store_bytes(to, cells);
    case FORMAT_FLOAT32_IN_BF16: return store_bfloat16(to, cells);
    case FORMAT_FLOAT32_IN_FLOAT16: return store_float16(to, cells);
    }
}

/* `sum` gains the products of two vectors of cells. */
INLINE vec multiply_add(int format, int vnni, vec sum, vec a, vec b) {
    if (arithmetic_of(format) == FORMAT_INT16) return add_integer_products(vnni, sum, a, b);
    return format == FORMAT_BF16 ? add_pair_products(sum, a, b) : sum + a * b;
}
