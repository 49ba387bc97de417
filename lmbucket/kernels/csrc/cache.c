/* The continuous cache: how much of a token's attention over the tokens before it falls on those
   that were followed by its own label. */
#include <math.h>

#include "team.h"

typedef struct {
    count_t tokens, earlier; /* the columns are the earlier tokens, and then these */
    count_t size;            /* how many each token looks back over */
    const float *likeness;   /* (tokens, earlier + tokens) */
    const int32_t *labels;   /* of each column */
    count_t theta_count;
    const float *thetas;
    float *chances; /* (tokens, theta_count); NaN for a token with none before it */
} cache_block;

static void cache_rows(const void *shared, span tokens) {
    const cache_block *block = shared;
    for (count_t token = tokens.begin; token < tokens.end; token++) {
        count_t end = block->earlier + token, begin = most(0, end - block->size);
        const float *row = block->likeness + token * (block->earlier + block->tokens);
#define EACH_COLUMN for (count_t at = begin; at < end; at += LANES)
        vec peaks = splat(-INFINITY);
        EACH_COLUMN
            peaks = larger(peaks, choose(first_lanes(end - at), load_some(row + at, end - at), peaks));
        float peak = lane_max(peaks);
        for (count_t turn = 0; turn < block->theta_count; turn++) {
            vec all = {0}, same = {0};
            EACH_COLUMN {
                vec shifted = (load_some(row + at, end - at) - peak) * block->thetas[turn];
                vec weight = choose(first_lanes(end - at), exponential(shifted), splat(0));
                ivec labels = (ivec)load_some((const float *)block->labels + at, end - at);
                all += weight, same += choose(labels == block->labels[end], weight, splat(0));
            }
            block->chances[token * block->theta_count + turn] = lane_sum(same) / lane_sum(all);
        }
    }
}

EXPORT void cache_chances(count_t threads, const cache_block *block) {
    count_t values = least(block->size, block->earlier + block->tokens) * block->theta_count;
    run_spans(threads, block->tokens, values, cache_rows, block);
}
