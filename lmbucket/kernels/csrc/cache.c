/* The continuous cache: how much of a token's attention over the tokens before it falls on those
   that were followed by its own label. */
#include <math.h>

#include "team.h"

static void cache_rows(const void *shared, span tokens) {
    const cache_block *block = shared;
    for (count_t token = tokens.begin; token < tokens.end; token++) {
        count_t end = block->earlier + token, begin = max(0, end - block->size);
        const float *row = block->similarities + token * (block->earlier + block->tokens);
#define FOR_EACH_COLUMN for (count_t at = begin; at < end; at += LANES)
        vec peaks = splat(-INFINITY);
        FOR_EACH_COLUMN
            peaks = vec_max(peaks,
                            where(first_lanes(end - at), load_up_to(row + at, end - at), peaks));
        float peak = lane_max(peaks);
        for (count_t theta = 0; theta < block->theta_count; theta++) {
            vec total = {0}, matching = {0};
            FOR_EACH_COLUMN {
                vec shifted = (load_up_to(row + at, end - at) - peak) * block->thetas[theta];
                vec weight = where(first_lanes(end - at), vec_exp(shifted), splat(0));
                ivec labels = (ivec)load_up_to((const float *)block->labels + at, end - at);
                total += weight;
                matching += where(labels == block->labels[end], weight, splat(0));
            }
            block->probabilities[token * block->theta_count + theta] =
                lane_sum(matching) / lane_sum(total);
        }
    }
}

void cache_probabilities(count_t threads, const cache_block *block) {
    count_t values = min(block->size, block->earlier + block->tokens) * block->theta_count;
    run_spans(threads, block->tokens, values, cache_rows, block);
}
