/* Logits, bias, softmax, loss and gradients for one block of tokens.

   A softmax usually waits for each token's largest logit. Here logits are shifted by the label's
   own, which is known beforehand, so that they are exponentiated in the product's registers and
   never passed over again: the division by their sum moves into the two backward products. Only
   a token whose label is far below the top could overflow, and then its block is done once more. */
#include <math.h>

#include "product.h"

#define CHUNK_PANELS (192 / TILE_COLUMNS)
#define CHUNK_WORDS (CHUNK_PANELS * TILE_COLUMNS)
#define TASK_TOKENS 192
#define MIN_PARALLEL_WORK 40000 /* logits */
#define SAFE_PEAK 40.0f

typedef struct {
    const output_block *block;
    count_t chunks, row_parts;
    float *shifts, *label_values; /* (tokens) */
    float *peaks, *sums;          /* (chunks, tokens) */
} softmax_job;

static count_t chunk_count(const packed_matrix *weight) {
    return ceil_div(panel_count(weight), CHUNK_PANELS);
}

count_t output_scratch_size(const packed_matrix *weight, count_t tokens) {
    return (2 + 2 * chunk_count(weight)) * tokens;
}

static void exponentiate_chunk(const void *shared, count_t task) {
    const softmax_job *job = shared;
    const output_block *block = job->block;
    const packed_matrix *weight = block->weight;
    count_t chunk = task / job->row_parts;
    span tokens =
        part_of(block->tokens, tile_rows(weight->format), task % job->row_parts, job->row_parts);
    span panels = {chunk * CHUNK_PANELS, min((chunk + 1) * CHUNK_PANELS, panel_count(weight))};
    span words = {panel_start(weight, panels.begin), panel_start(weight, panels.end)};
    count_t rows = tokens.end - tokens.begin;

    vec peaks[TASK_TOKENS], sums[TASK_TOKENS], discarded[TASK_TOKENS * CHUNK_WORDS / LANES];
    for (count_t row = 0; row < rows; row++) {
        peaks[row] = splat(-INFINITY);
        sums[row] = splat(0);
    }
    float *out = (float *)discarded;
    if (block->exponentials) out = block->exponentials + tokens.begin * block->stride + words.begin;
    product logits = {
        .left = block->features + tokens.begin * weight->depth,
        .left_stride = weight->depth,
        .right = weight,
        .out_stride = block->exponentials ? block->stride : CHUNK_WORDS,
        .bias = block->bias,
        .activation = ACTIVATION_EXPONENTIAL,
        .softmax = &(softmax_rows){job->shifts + tokens.begin, peaks, sums},
    };
    multiply_part(&logits, (span){0, rows}, panels, out);
    for (count_t row = 0; row < rows; row++) {
        count_t token = tokens.begin + row, label = block->labels[token];
        job->peaks[chunk * block->tokens + token] = lane_max(peaks[row]);
        job->sums[chunk * block->tokens + token] = lane_sum(sums[row]);
        if (label >= words.begin && label < words.end)
            job->label_values[token] = out[row * logits.out_stride + label - words.begin];
    }
}

/* Leaves each token's peak and sum over all words in the first chunk's place. */
static void exponentiate(count_t threads, const softmax_job *job) {
    count_t tokens = job->block->tokens;
    run_tasks(threads, job->chunks * job->row_parts, exponentiate_chunk, job);
    for (count_t token = 0; token < tokens; token += LANES) {
        vec peak = splat(-INFINITY), sum = {0}, compensation = {0};
        for (count_t at = token; at < job->chunks * tokens; at += tokens) {
            peak = vec_max(peak, load_up_to(job->peaks + at, tokens - token));
            /* Kahan's sum, since a vocabulary may have thousands of chunks. */
            vec term = load_up_to(job->sums + at, tokens - token) - compensation;
            vec next = sum + term;
            compensation = (next - sum) - term;
            sum = next;
        }
        store_up_to(job->peaks + token, peak, tokens - token);
        store_up_to(job->sums + token, sum, tokens - token);
    }
}

void output_layer(count_t threads, const output_block *block) {
    count_t tokens = block->tokens, chunks = chunk_count(block->weight);
    softmax_job job = {block, chunks, ceil_div(tokens, TASK_TOKENS), block->scratch};
    job.label_values = job.shifts + tokens;
    job.peaks = job.label_values + tokens;
    job.sums = job.peaks + chunks * tokens;
    if (max(tokens, 8) * block->weight->columns < MIN_PARALLEL_WORK) threads = 1;

    memcpy(job.shifts, block->label_logits, tokens * sizeof(float));
    exponentiate(threads, &job);
    int overflowed = 0;
    for (count_t token = 0; token < tokens; token++)
        if (fabsf(job.peaks[token]) > SAFE_PEAK) {
            job.shifts[token] += job.peaks[token];
            overflowed = 1;
        }
    if (overflowed) exponentiate(threads, &job);

    for (count_t token = 0; token < tokens; token++) {
        float total = job.sums[token], label_value = job.label_values[token];
        /* The product's own value for the label keeps a loss from rounding to below zero. */
        double label_deficit = label_value > 1e-30f
                                   ? -log(label_value)
                                   : job.shifts[token] - block->label_logits[token];
        block->losses[token] = log(total) + label_deficit;
        block->hits[token] = label_value >= vec_exp(splat(job.peaks[token]))[0];
        if (!block->exponentials) continue;
        float *at_label = block->exponentials + token * block->stride + block->labels[token];
        *at_label -= total;
        block->factors[token] = block->scale / total;
        if (!block->label_gradients) continue;
        block->label_gradients[token] = *at_label * block->factors[token];
        *at_label = 0;
    }
}
