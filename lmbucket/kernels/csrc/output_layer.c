/* Logits, bias, softmax, loss and gradients for one block of tokens.

   Each thread takes a range of the vocabulary, a chunk at a time, and exponentiates a chunk
   against its own maximum while it is still in cache. Once the chunks' sums are combined, each
   is rescaled in place into its gradient and goes straight into the two backward products. */
#include <math.h>

#include "team.h"

typedef struct {
    count_t tokens, width, words, chunk;
    const float *features, *weight, *bias; /* (tokens, width), (words, width), (words) */
    const int32_t *labels;
    float *losses;
    uint8_t *hits;                         /* whether the label had the top logit */
    float *logits;                         /* chunks * (tokens, chunk); scoring needs one a thread */
    float *peaks, *sums;                   /* (chunks, tokens) */
    /* The rest is for learning; NULL when scoring. */
    float *d_features;                     /* (threads, tokens, width); the first gets the sum */
    float *d_weight, *d_bias;              /* added to */
    float scale;
} output_block;

static float add_bias(float *logits, const float *bias, count_t size) {
    vec peaks[2] = {splat(-INFINITY), splat(-INFINITY)};
    count_t at = 0;
    for (; at + 2 * LANES <= size; at += 2 * LANES)
        for (int half = 0; half < 2; half++) {
            vec value = load(logits + at + half * LANES) + load(bias + at + half * LANES);
            store(logits + at + half * LANES, value);
            peaks[half] = larger(peaks[half], value);
        }
    float peak = lane_max(larger(peaks[0], peaks[1]));
    for (; at < size; at++) {
        logits[at] += bias[at];
        if (logits[at] > peak) peak = logits[at];
    }
    return peak;
}

static float exponentiate(float *logits, float peak, count_t size) {
    vec sum = splat(0);
    count_t at = 0;
#pragma GCC unroll 4
    for (; at + LANES <= size; at += LANES) {
        vec value = exponential(load(logits + at) - peak);
        store(logits + at, value);
        sum += value;
    }
    if (at < size) {
        vec value = exponential(load_some(logits + at, size - at, -INFINITY) - peak);
        store_some(logits + at, value, size - at);
        sum += value;
    }
    return lane_sum(sum);
}

static void chunk_forward(const output_block *block, count_t chunk, float *logits) {
    count_t first = chunk * block->chunk, size = least(block->chunk, block->words - first);
    product(PLAIN, TRANSPOSED, block->tokens, size, block->width, block->features, block->width,
            block->weight + first * block->width, block->width, 0, logits, block->chunk);
    for (count_t token = 0; token < block->tokens; token++, logits += block->chunk) {
        float peak = add_bias(logits, block->bias + first, size);
        count_t label = block->labels[token] - first;
        if (label >= 0 && label < size) block->losses[token] = logits[label];
        block->peaks[chunk * block->tokens + token] = peak;
        block->sums[chunk * block->tokens + token] = exponentiate(logits, peak, size);
    }
}

/* Turns the label's logit into its loss, and each chunk's sum into the factor that rescales it. */
static void combine_chunks(const output_block *block, count_t token, count_t chunks) {
    count_t tokens = block->tokens;
    float *peaks = block->peaks + token, *sums = block->sums + token, peak = -INFINITY;
    for (count_t chunk = 0; chunk < chunks; chunk++)
        if (peaks[chunk * tokens] > peak) peak = peaks[chunk * tokens];
    double total = 0;
    for (count_t chunk = 0; chunk < chunks; chunk++) {
        float factor = expf(peaks[chunk * tokens] - peak);
        total += (double)factor * sums[chunk * tokens];
        sums[chunk * tokens] = factor;
    }
    for (count_t chunk = 0; chunk < chunks; chunk++) sums[chunk * tokens] *= block->scale / total;
    block->hits[token] = block->losses[token] >= peak;
    block->losses[token] = log(total) + (peak - block->losses[token]);
}

static void chunk_backward(const output_block *block, count_t chunk, float keep, float *d_features) {
    count_t tokens = block->tokens, width = block->width;
    count_t first = chunk * block->chunk, size = least(block->chunk, block->words - first);
    float *d_logits = block->logits + first * tokens, *restrict d_bias = block->d_bias + first;
    for (count_t token = 0; token < tokens; token++) {
        float *restrict row = d_logits + token * block->chunk;
        float factor = block->sums[chunk * tokens + token];
        for (count_t at = 0; at < size; at++) d_bias[at] += row[at] *= factor;
        count_t label = block->labels[token] - first;
        if (label >= 0 && label < size) row[label] -= block->scale, d_bias[label] -= block->scale;
    }
    product(TRANSPOSED, PLAIN, size, width, tokens, d_logits, block->chunk, block->features, width,
            1, block->d_weight + first * width, width);
    product(PLAIN, PLAIN, tokens, width, size, d_logits, block->chunk,
            block->weight + first * width, width, keep, d_features, width);
}

void output_layer(count_t threads, const output_block *block) {
    count_t chunks = parts_of(block->words, block->chunk), values = block->tokens * block->width;
#pragma omp parallel num_threads(least(threads, chunks))
    {
        WITHOUT_DENORMALS;
        count_t thread = omp_get_thread_num();
        span own = own_span(chunks, 1), tokens = own_span(block->tokens, 16);
        for (count_t chunk = own.begin; chunk < own.end; chunk++) {
            count_t slot = block->d_features ? chunk : thread;
            chunk_forward(block, chunk, block->logits + slot * block->chunk * block->tokens);
        }
#pragma omp barrier
        for (count_t token = tokens.begin; token < tokens.end; token++)
            combine_chunks(block, token, chunks);
        if (block->d_features) {
#pragma omp barrier
            for (count_t chunk = own.begin; chunk < own.end; chunk++)
                chunk_backward(block, chunk, chunk > own.begin, block->d_features + thread * values);
#pragma omp barrier
            span part = own_span(values, 16);
            for (int other = 1; other < omp_get_num_threads(); other++)
                for (count_t at = part.begin; at < part.end; at++)
                    block->d_features[at] += block->d_features[other * values + at];
        }
    }
}
