/* Brings rows that will be read next into the second-level cache, a few lines at a time. Asked for
   all at once, they would stall the core as long as reading them does. */
#pragma once

#include "simd.h"

#define LINE_WORDS 16

typedef struct {
    const float *row;
    count_t rows, stride, row_lines;
    count_t line; /* the next of `row` */
    count_t lines_per_turn;
} prefetcher;

/* For `rows` rows of `length` floats, over so many calls of `prefetch_some`. */
INLINE prefetcher prefetcher_of(const float *first, count_t rows, count_t stride, count_t length,
                                count_t turns) {
    count_t row_lines = ceil_div(length, LINE_WORDS) + 1; /* a row may begin within a line */
    return (prefetcher){first, rows, stride, row_lines, 0, ceil_div(rows * row_lines, turns)};
}

INLINE void prefetch_some(prefetcher *from) {
    prefetcher at = *from;
    for (count_t remaining = at.lines_per_turn; remaining > 0 && at.rows > 0; remaining--) {
        __builtin_prefetch(at.row + at.line * LINE_WORDS, 0, 2);
        if (++at.line == at.row_lines) {
            at.line = 0;
            at.row += at.stride;
            at.rows--;
        }
    }
    *from = at;
}
