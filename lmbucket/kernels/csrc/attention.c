/* Scaled dot-product attention within each of some packed sequences, forward and backward.

   One head of one sequence goes a block of queries at a time, so that its weights stay in cache.
   They are never stored: the backward pass makes them again. All of it is in float32. */
#include <math.h>

#include "dropout.h"
#include "product.h"

#define BLOCK_QUERIES 48
#define OUT_VECTORS 4 /* sums that a lone query keeps going at once */

/* A task's scratch. */
typedef struct {
    float *weights, *d_weights; /* (BLOCK_QUERIES, stride) */
    count_t stride;
    float *factors[4]; /* for packed matrices: the first three hold one head's keys and values */
    count_t packed_offset, packed_sequence; /* which head's, and whose; -1 before the first */
} buffers;

/* Some queries of one head of one sequence. Offsets lead to their part of an array. */
typedef struct {
    const attention *job;
    const buffers *scratch;
    count_t head, first_query, queries;
    count_t keys, seen; /* the sequence's, and how many of them these queries reach */
    count_t query_offset, key_offset, out_offset;
    const int32_t *key_rows;
} query_block;

/* An odd number of cache lines, so that rows fall in different sets. */
static count_t weights_stride(count_t longest) { return (ceil_div(longest, 16) | 1) * 16; }

static count_t factor_size(count_t longest, count_t head_width) {
    return round_up(max(longest, BLOCK_QUERIES), 16) * round_up(head_width, 16);
}

count_t attention_task_size(count_t longest, count_t head_width) {
    return 2 * BLOCK_QUERIES * weights_stride(longest) + 4 * factor_size(longest, head_width);
}

/* All of a head's keys or values, as a right factor. */
static packed_matrix factor_in(const query_block *block, int slot, int transposed) {
    count_t width = block->job->head_width;
    return (packed_matrix){.depth = transposed ? width : block->keys,
                           .columns = transposed ? block->keys : width,
                           .format = FORMAT_FLOAT32, .cells = block->scratch->factors[slot]};
}

static void pack_factor(const query_block *block, const float *all, int slot, int transposed) {
    packed_matrix matrix = factor_in(block, slot, transposed);
    pack_serial(&matrix, all + block->key_offset, block->job->key_stride, transposed,
                block->key_rows);
}

/* Once for all of a head's blocks, and for the other heads of its group. */
static void pack_head(const query_block *block, buffers *scratch, count_t sequence) {
    const attention *job = block->job;
    if (scratch->packed_sequence == sequence && scratch->packed_offset == block->key_offset) return;
    scratch->packed_sequence = sequence;
    scratch->packed_offset = block->key_offset;
    pack_factor(block, job->keys, 0, 1);
    pack_factor(block, job->values, 1, job->d_keys != NULL);
    if (job->d_keys) pack_factor(block, job->keys, 2, 0);
}

/* Each row of `out` becomes that query's row of `left` times each seen row in the slot. */
static void dot_with_seen(const query_block *block, const float *left, count_t left_stride,
                          int slot, float *out) {
    packed_matrix right = factor_in(block, slot, 1);
    count_t panels = ceil_div(block->seen, TILE_COLUMNS);
    while (panel_start(&right, panels) < block->seen) panels++; /* the last few are narrower */
    product work = {.rows = block->queries, .left = left, .left_stride = left_stride,
                    .right = &right, .out = out, .out_stride = block->scratch->stride};
    multiply_part(&work, (span){0, block->queries}, (span){0, panels}, out);
}

/* Each row of `out` becomes the seen rows in the slot, summed with that query's `weights`. */
static void sum_seen(const query_block *block, const float *weights, int slot, float *out,
                     count_t out_stride) {
    packed_matrix right = factor_in(block, slot, 0);
    right.packed_depth = block->keys;
    right.depth = block->seen;
    product work = {.rows = block->queries, .left = weights, .left_stride = block->scratch->stride,
                    .right = &right, .out = out, .out_stride = out_stride};
    multiply_part(&work, (span){0, block->queries}, (span){0, panel_count(&right)}, out);
}

/* Each key's row of `out` gains the block's `rows`, weighted by that key's column of `weights`. */
static void add_to_keys(const query_block *block, const float *weights, const float *rows,
                        count_t stride, float *out) {
    packed_matrix right = {.depth = block->queries, .columns = block->job->head_width,
                           .format = FORMAT_FLOAT32, .cells = block->scratch->factors[3]};
    pack_serial(&right, rows, stride, 0, NULL);
    out += block->key_offset;
    product work = {.rows = block->seen, .left = weights, .left_stride = block->scratch->stride,
                    .left_transposed = 1, .right = &right, .out = out,
                    .out_stride = block->job->key_stride, .add = 1};
    multiply_part(&work, (span){0, block->seen}, (span){0, panel_count(&right)}, out);
}

static count_t keys_seen(const query_block *block, count_t query) {
    return block->job->visible ? block->job->visible[block->first_query + query] : block->seen;
}

static count_t dropout_place(const query_block *block, count_t query) {
    return ((block->first_query + query) * block->job->heads + block->head) * block->job->longest;
}

#define FOR_EACH_KEY for (count_t at = 0; at < block->seen; at += LANES)

/* The job's mask for a query's keys from `at` on. */
INLINE vec key_mask(const query_block *block, count_t query, count_t at) {
    const attention *job = block->job;
    if (!job->mask) return splat(1);
    const float *row = job->mask + (block->first_query + query) * job->longest;
    return load_up_to(row + at, job->longest - at);
}

INLINE ivec is_seen(const query_block *block, count_t query, count_t at) {
    return first_lanes(keys_seen(block, query) - at) & (key_mask(block, query, at) != 0);
}

/* What a query's weights are multiplied by after the softmax: the two masks. */
INLINE vec weight_factor(const query_block *block, dropout_mask dropout, count_t query,
                         count_t at) {
    return mask_at(dropout, dropout_place(block, query) + at) * key_mask(block, query, at);
}

/* Leaves a query's exponentials, with zeros for the keys it cannot see. Returns 1 / their sum, or
   0 if it sees none. */
INLINE float exponentiate(const query_block *block, count_t query, float *row, float scale) {
    vec peaks = splat(-INFINITY), total = {0};
    FOR_EACH_KEY peaks = vec_max(peaks, where(is_seen(block, query, at), load(row + at), peaks));
    float peak = lane_max(peaks);
    FOR_EACH_KEY {
        vec value = vec_exp((load(row + at) - peak) * scale);
        value = where(is_seen(block, query, at), value, splat(0));
        store(row + at, value);
        total += value;
    }
    float sum = lane_sum(total);
    return sum == 0 ? 0 : 1 / sum;
}

static void block_forward(const query_block *block) {
    const attention *job = block->job;
    const buffers *scratch = block->scratch;
    dropout_mask dropout = make_dropout_mask(job->rate, job->seed);
    float scale = 1 / sqrtf(job->head_width);
    const float *queries = job->queries + block->query_offset;
    dot_with_seen(block, queries, job->query_stride, 0, scratch->weights);
    for (count_t query = 0; query < block->queries; query++) {
        float *row = scratch->weights + query * scratch->stride;
        float inverse_sum = exponentiate(block, query, row, scale);
        FOR_EACH_KEY {
            vec weight = load(row + at) * inverse_sum;
            store(row + at, weight * weight_factor(block, dropout, query, at));
        }
    }
    sum_seen(block, scratch->weights, 1, job->out + block->out_offset,
             job->heads * job->head_width);
}

/* One query reads each key once, so packing them would cost more than it saves. */
static void query_forward(const query_block *block) {
    const attention *job = block->job;
    const float *query = job->queries + block->query_offset;
    float *weights = block->scratch->weights;
    count_t width = job->head_width;
#define KEY_ROW \
    (block->key_offset + (block->key_rows ? block->key_rows[key] : key) * job->key_stride)
    for (count_t key = 0; key < block->seen; key++) {
        const float *key_row = job->keys + KEY_ROW;
        vec sums = {0};
        for (count_t at = 0; at < width; at += LANES) {
            sums += load_up_to(query + at, width - at) * load_up_to(key_row + at, width - at);
            __builtin_prefetch(job->values + KEY_ROW + at, 0, 2);
        }
        weights[key] = lane_sum(sums);
    }
    float inverse_sum = exponentiate(block, 0, weights, 1 / sqrtf(width));
    for (count_t first = 0; first < width; first += OUT_VECTORS * LANES) {
        vec sums[OUT_VECTORS] = {{0}};
#define FOR_EACH_PART \
    UNROLLED for (count_t part = 0, at = first; part < OUT_VECTORS; part++, at += LANES)
        for (count_t key = 0; key < block->seen; key++)
            FOR_EACH_PART
                sums[part] += weights[key] * load_up_to(job->values + KEY_ROW + at, width - at);
        FOR_EACH_PART
            store_up_to(job->out + block->out_offset + at, sums[part] * inverse_sum, width - at);
    }
}

static void block_backward(const query_block *block) {
    const attention *job = block->job;
    const buffers *scratch = block->scratch;
    const float *queries = job->queries + block->query_offset;
    const float *d_out = job->out + block->out_offset;
    count_t units = job->heads * job->head_width;
    dropout_mask dropout = make_dropout_mask(job->rate, job->seed);
    float scale = 1 / sqrtf(job->head_width);
    dot_with_seen(block, queries, job->query_stride, 0, scratch->weights);
    dot_with_seen(block, d_out, units, 1, scratch->d_weights);
    for (count_t query = 0; query < block->queries; query++) {
        float *row = scratch->weights + query * scratch->stride;
        float *d_row = scratch->d_weights + query * scratch->stride;
        float inverse_sum = exponentiate(block, query, row, scale);
        vec products = {0};
        FOR_EACH_KEY {
            vec kept = load(row + at) * inverse_sum * weight_factor(block, dropout, query, at);
            vec term = where(first_lanes(block->seen - at), kept * load(d_row + at), splat(0));
            store(d_row + at, term);
            products += term;
        }
        float mean = lane_sum(products);
        FOR_EACH_KEY {
            vec weight = load(row + at) * inverse_sum;
            store(d_row + at, (load(d_row + at) - weight * mean) * scale);
            store(row + at, weight * weight_factor(block, dropout, query, at));
        }
    }
    sum_seen(block, scratch->d_weights, 2, job->d_queries + block->query_offset,
             job->query_stride);
    add_to_keys(block, scratch->d_weights, queries, job->query_stride, job->d_keys);
    add_to_keys(block, scratch->weights, d_out, units, job->d_values);
}

static void attend_head(const attention *job, buffers *scratch, count_t sequence, count_t head) {
    count_t first_key = job->key_starts[sequence], keys = job->key_starts[sequence + 1] - first_key;
    count_t first = job->query_starts[sequence], queries = job->query_starts[sequence + 1] - first;
    count_t column = head * job->head_width;
    query_block block = {job, scratch, head, .keys = keys,
                         .key_offset = head / job->group * job->head_width};
    if (job->key_rows)
        block.key_rows = job->key_rows + first_key;
    else
        block.key_offset += first_key * job->key_stride;
    int clears_gradients = job->d_keys && head % job->group == 0;
    for (count_t key = 0; clears_gradients && key < keys; key++)
        for (count_t at = 0; at < job->head_width; at += LANES) {
            count_t place = block.key_offset + key * job->key_stride + at;
            store_up_to(job->d_keys + place, splat(0), job->head_width - at);
            store_up_to(job->d_values + place, splat(0), job->head_width - at);
        }
    int is_lone_query = queries == 1 && !job->d_keys && !job->rate && !job->mask;
    if (queries && !is_lone_query) pack_head(&block, scratch, sequence);
    for (count_t part = 0, parts = ceil_div(queries, BLOCK_QUERIES); part < parts; part++) {
        span rows = part_of(queries, TILE_ROWS, part, parts);
        block.first_query = first + rows.begin;
        block.queries = rows.end - rows.begin;
        block.query_offset = block.first_query * job->query_stride + column;
        block.out_offset = block.first_query * job->heads * job->head_width + column;
        if (!job->visible) block.seen = keys;
        for (count_t query = 0; job->visible && query < block.queries; query++)
            block.seen = max(block.seen, keys_seen(&block, query));
        if (job->d_keys)
            block_backward(&block);
        else if (is_lone_query)
            query_forward(&block);
        else
            block_forward(&block);
    }
}

static void attend_task(const void *shared, count_t task) {
    const attention *job = shared;
    count_t task_size = attention_task_size(job->longest, job->head_width);
    buffers scratch = {job->scratch + task * task_size, .stride = weights_stride(job->longest),
                       .packed_sequence = -1};
    scratch.d_weights = scratch.weights + BLOCK_QUERIES * scratch.stride;
    float *packed = scratch.d_weights + BLOCK_QUERIES * scratch.stride;
    for (int slot = 0; slot < 4; slot++)
        scratch.factors[slot] = packed + slot * factor_size(job->longest, job->head_width);
    /* Going backward, a group's heads add to the same gradients, so one task takes them all. */
    count_t grain = job->d_keys ? job->group : 1;
    span items = part_of(job->sequences * job->heads, grain, task, job->tasks);
    for (count_t item = items.begin; item < items.end; item++)
        attend_head(job, &scratch, item / job->heads, item % job->heads);
}

void attend(count_t threads, const attention *job) {
    run_tasks(threads, job->tasks, attend_task, job);
}
