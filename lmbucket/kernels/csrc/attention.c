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
    float *factors[4]; /* for packed matrices */
} buffers;

/* Some queries of one head of one sequence. Offsets lead to their part of an array. */
typedef struct {
    const attention *job;
    const buffers *scratch;
    count_t head, first_query, queries, seen;
    count_t query_offset, key_offset, out_offset;
    const int32_t *key_rows;
    int sees_more; /* than the block before it, whose packed keys and values otherwise serve */
} query_block;

/* An odd number of cache lines, so that rows fall in different sets. */
static count_t weights_stride(count_t longest) { return (ceil_div(longest, 16) | 1) * 16; }

static count_t factor_size(count_t longest, count_t head_width) {
    return round_up(max(longest, BLOCK_QUERIES), 16) * round_up(head_width, 16);
}

count_t attention_task_size(count_t longest, count_t head_width) {
    return 2 * BLOCK_QUERIES * weights_stride(longest) + 4 * factor_size(longest, head_width);
}

/* The keys or values that a block sees, as a right factor. */
static packed_matrix seen_rows(const query_block *block, const float *all, int transposed,
                               int slot) {
    count_t width = block->job->head_width;
    packed_matrix matrix = {.depth = transposed ? width : block->seen,
                            .columns = transposed ? block->seen : width,
                            .format = FORMAT_FLOAT32, .cells = block->scratch->factors[slot]};
    if (block->sees_more)
        pack_serial(&matrix, all + block->key_offset, block->job->key_stride, transposed,
                    block->key_rows);
    return matrix;
}

static void multiply_serial(count_t rows, const float *left, count_t left_stride,
                            packed_matrix right, float *out, count_t out_stride) {
    product work = {.rows = rows, .left = left, .left_stride = left_stride,
                    .right = &right, .out = out, .out_stride = out_stride};
    multiply_part(&work, (span){0, rows}, (span){0, panel_count(&right)}, out);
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
    multiply_serial(block->queries, job->queries + block->query_offset, job->query_stride,
                    seen_rows(block, job->keys, 1, 0), scratch->weights, scratch->stride);
    for (count_t query = 0; query < block->queries; query++) {
        float *row = scratch->weights + query * scratch->stride;
        float inverse_sum = exponentiate(block, query, row, scale);
        FOR_EACH_KEY {
            vec weight = load(row + at) * inverse_sum;
            store(row + at, weight * weight_factor(block, dropout, query, at));
        }
    }
    multiply_serial(block->queries, scratch->weights, scratch->stride,
                    seen_rows(block, job->values, 0, 1), job->out + block->out_offset,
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
    multiply_serial(block->queries, queries, job->query_stride, seen_rows(block, job->keys, 1, 0),
                    scratch->weights, scratch->stride);
    multiply_serial(block->queries, d_out, units, seen_rows(block, job->values, 1, 1),
                    scratch->d_weights, scratch->stride);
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
    multiply_serial(block->queries, scratch->d_weights, scratch->stride,
                    seen_rows(block, job->keys, 0, 2), job->d_queries + block->query_offset,
                    job->query_stride);
    add_to_keys(block, scratch->d_weights, queries, job->query_stride, job->d_keys);
    add_to_keys(block, scratch->weights, d_out, units, job->d_values);
}

static void attend_head(const attention *job, const buffers *scratch, count_t sequence,
                        count_t head) {
    count_t first_key = job->key_starts[sequence], keys = job->key_starts[sequence + 1] - first_key;
    count_t first = job->query_starts[sequence], queries = job->query_starts[sequence + 1] - first;
    count_t column = head * job->head_width;
    query_block block = {job, scratch, head, .key_offset = column};
    if (job->key_rows)
        block.key_rows = job->key_rows + first_key;
    else
        block.key_offset += first_key * job->key_stride;
    for (count_t key = 0; job->d_keys && key < keys; key++)
        for (count_t at = 0; at < job->head_width; at += LANES) {
            count_t place = block.key_offset + key * job->key_stride + at;
            store_up_to(job->d_keys + place, splat(0), job->head_width - at);
            store_up_to(job->d_values + place, splat(0), job->head_width - at);
        }
    for (count_t part = 0, parts = ceil_div(queries, BLOCK_QUERIES); part < parts; part++) {
        span rows = part_of(queries, TILE_ROWS, part, parts);
        block.first_query = first + rows.begin;
        block.queries = rows.end - rows.begin;
        block.query_offset = block.first_query * job->query_stride + column;
        block.out_offset = block.first_query * job->heads * job->head_width + column;
        count_t before = block.seen;
        if (!job->visible) block.seen = keys;
        for (count_t query = 0; job->visible && query < block.queries; query++)
            block.seen = max(block.seen, keys_seen(&block, query));
        block.sees_more = block.seen > before;
        if (job->d_keys)
            block_backward(&block);
        else if (queries == 1 && !job->rate && !job->mask)
            query_forward(&block);
        else
            block_forward(&block);
    }
}

static void attend_task(const void *shared, count_t task) {
    const attention *job = shared;
    count_t task_size = attention_task_size(job->longest, job->head_width);
    buffers scratch = {job->scratch + task * task_size, .stride = weights_stride(job->longest)};
    scratch.d_weights = scratch.weights + BLOCK_QUERIES * scratch.stride;
    float *packed = scratch.d_weights + BLOCK_QUERIES * scratch.stride;
    for (int slot = 0; slot < 4; slot++)
        scratch.factors[slot] = packed + slot * factor_size(job->longest, job->head_width);
    span items = part_of(job->sequences * job->heads, 1, task, job->tasks);
    for (count_t item = items.begin; item < items.end; item++)
        attend_head(job, &scratch, item / job->heads, item % job->heads);
}

void attend(count_t threads, const attention *job) {
    run_tasks(threads, job->tasks, attend_task, job);
}
