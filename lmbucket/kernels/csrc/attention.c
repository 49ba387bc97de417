/* Scaled dot-product attention within each of some packed sequences, forward and backward.

   One head of one sequence goes a block of queries at a time, so that its weights stay in cache.
   They are never stored: the backward pass makes them again. All of it is in float32. */
#include <math.h>

#include "noise.h"
#include "product.h"

#define BLOCK_QUERIES 48
#define MIXED_VECTORS 4 /* sums that a lone query keeps going at once */

typedef struct {
    count_t sequences, heads, head_width;
    count_t longest;                          /* the most keys in a sequence */
    const int32_t *query_starts, *key_starts; /* (sequences + 1) */
    const int32_t *key_rows; /* where each key and value lies; NULL means in turn, as learning needs */
    const int32_t *visible;  /* how many of its sequence's keys each query sees; NULL means all */
    const float *queries, *keys, *values; /* a row holds every head's */
    count_t query_stride, key_stride;
    float *mixed;                         /* dense; going backward, it holds its gradient */
    float *d_queries, *d_keys, *d_values; /* at the same strides; NULL going forward */
    count_t tasks;
    float *scratch; /* attention_scratch_size */
    count_t seed;
    float rate;
} attention;

/* A task's scratch. */
typedef struct {
    float *weights, *d_weights; /* (BLOCK_QUERIES, stride) */
    count_t stride;
    float *factors[4]; /* for packed matrices */
} buffers;

/* Some queries of one head of one sequence. Offsets lead to their part of an array. */
typedef struct {
    const attention *of;
    const buffers *own;
    count_t head, first_query, queries, seen;
    count_t query_offset, key_offset, mixed_offset;
    const int32_t *key_rows;
    int sees_more; /* than the block before it, whose packed keys and values otherwise serve */
} query_block;

/* An odd number of cache lines, so that rows fall in different sets. */
static count_t weights_stride(const attention *of) { return (parts_of(of->longest, 16) | 1) * 16; }

static count_t factor_size(const attention *of) {
    return round_up(most(of->longest, BLOCK_QUERIES), 16) * round_up(of->head_width, 16);
}

static count_t task_size(const attention *of) {
    return 2 * BLOCK_QUERIES * weights_stride(of) + 4 * factor_size(of);
}

EXPORT count_t attention_scratch_size(const attention *of) { return of->tasks * task_size(of); }

/* The keys or values that a block sees, as a right factor. */
static packed_matrix seen_rows(const query_block *block, const float *all, int transposed, int slot) {
    count_t width = block->of->head_width;
    packed_matrix matrix = {transposed ? width : block->seen, transposed ? block->seen : width};
    matrix.cells = block->own->factors[slot];
    if (block->sees_more)
        pack_alone(&matrix, all + block->key_offset, block->of->key_stride, transposed, block->key_rows);
    return matrix;
}

static void multiply_alone(count_t rows, const float *left, count_t left_stride, packed_matrix right,
                           float *out, count_t out_stride) {
    product work = {rows, left, left_stride, 0, &right, out, out_stride};
    multiply_part(&work, (span){0, rows}, (span){0, panel_count(&right)}, out);
}

/* Each key's row of `out` gains the block's `rows`, weighted by that key's column of `weights`. */
static void add_to_keys(const query_block *block, const float *weights, const float *rows,
                        count_t stride, float *out) {
    packed_matrix right = {block->queries, block->of->head_width, .cells = block->own->factors[3]};
    pack_alone(&right, rows, stride, 0, NULL);
    out += block->key_offset;
    product work = {block->seen, weights, block->own->stride, 1, &right, out, block->of->key_stride, 1};
    multiply_part(&work, (span){0, block->seen}, (span){0, panel_count(&right)}, out);
}

static count_t keys_seen(const query_block *block, count_t query) {
    return block->of->visible ? block->of->visible[block->first_query + query] : block->seen;
}

static count_t noise_place(const query_block *block, count_t query) {
    return ((block->first_query + query) * block->of->heads + block->head) * block->of->longest;
}

#define EACH_KEY for (count_t at = 0; at < block->seen; at += LANES)

/* Leaves a query's exponentials, with zeros for the keys it cannot see; returns one over their sum. */
INLINE float exponentiate(const query_block *block, count_t query, float *row, float scale) {
    count_t seen = keys_seen(block, query);
    vec peaks = splat(-INFINITY), total = {0};
    EACH_KEY peaks = larger(peaks, choose(first_lanes(seen - at), load(row + at), peaks));
    float peak = lane_max(peaks);
    EACH_KEY {
        vec value = exponential((load(row + at) - peak) * scale);
        value = choose(first_lanes(seen - at), value, splat(0));
        store(row + at, value), total += value;
    }
    return 1 / lane_sum(total);
}

static void block_forward(const query_block *block) {
    const attention *of = block->of;
    const buffers *own = block->own;
    noise mask = noise_of(of->rate, of->seed);
    float scale = 1 / sqrtf(of->head_width);
    multiply_alone(block->queries, of->queries + block->query_offset, of->query_stride,
                   seen_rows(block, of->keys, 1, 0), own->weights, own->stride);
    for (count_t query = 0; query < block->queries; query++) {
        float *row = own->weights + query * own->stride;
        float share = exponentiate(block, query, row, scale);
        count_t place = noise_place(block, query);
        EACH_KEY store(row + at, load(row + at) * share * noise_at(mask, place + at));
    }
    multiply_alone(block->queries, own->weights, own->stride, seen_rows(block, of->values, 0, 1),
                   of->mixed + block->mixed_offset, of->heads * of->head_width);
}

/* One query reads each key once, so packing them would cost more than it saves. */
static void query_forward(const query_block *block) {
    const attention *of = block->of;
    const float *query = of->queries + block->query_offset;
    float *weights = block->own->weights;
    count_t width = of->head_width;
#define KEY_ROW (block->key_offset + (block->key_rows ? block->key_rows[key] : key) * of->key_stride)
    for (count_t key = 0; key < block->seen; key++) {
        const float *own = of->keys + KEY_ROW;
        vec sums = {0};
        for (count_t at = 0; at < width; at += LANES) {
            sums += load_some(query + at, width - at) * load_some(own + at, width - at);
            __builtin_prefetch(of->values + KEY_ROW + at, 0, 2);
        }
        weights[key] = lane_sum(sums);
    }
    float share = exponentiate(block, 0, weights, 1 / sqrtf(width));
    for (count_t first = 0; first < width; first += MIXED_VECTORS * LANES) {
        vec sums[MIXED_VECTORS] = {{0}};
#define EACH_PART UNROLLED for (count_t part = 0, at = first; part < MIXED_VECTORS; part++, at += LANES)
        for (count_t key = 0; key < block->seen; key++)
            EACH_PART sums[part] += weights[key] * load_some(of->values + KEY_ROW + at, width - at);
        EACH_PART store_some(of->mixed + block->mixed_offset + at, sums[part] * share, width - at);
    }
}

static void block_backward(const query_block *block) {
    const attention *of = block->of;
    const buffers *own = block->own;
    const float *queries = of->queries + block->query_offset, *d_mixed = of->mixed + block->mixed_offset;
    count_t units = of->heads * of->head_width;
    noise mask = noise_of(of->rate, of->seed);
    float scale = 1 / sqrtf(of->head_width);
    multiply_alone(block->queries, queries, of->query_stride, seen_rows(block, of->keys, 1, 0),
                   own->weights, own->stride);
    multiply_alone(block->queries, d_mixed, units, seen_rows(block, of->values, 1, 1),
                   own->d_weights, own->stride);
    for (count_t query = 0; query < block->queries; query++) {
        float *row = own->weights + query * own->stride, *d_row = own->d_weights + query * own->stride;
        float share = exponentiate(block, query, row, scale);
        count_t place = noise_place(block, query);
        vec products = {0};
        EACH_KEY {
            vec kept = load(row + at) * share * noise_at(mask, place + at);
            vec term = choose(first_lanes(block->seen - at), kept * load(d_row + at), splat(0));
            store(d_row + at, term), products += term;
        }
        float mean = lane_sum(products);
        EACH_KEY {
            vec weight = load(row + at) * share;
            store(d_row + at, (load(d_row + at) - weight * mean) * scale);
            store(row + at, weight * noise_at(mask, place + at));
        }
    }
    multiply_alone(block->queries, own->d_weights, own->stride, seen_rows(block, of->keys, 0, 2),
                   of->d_queries + block->query_offset, of->query_stride);
    add_to_keys(block, own->d_weights, queries, of->query_stride, of->d_keys);
    add_to_keys(block, own->weights, d_mixed, units, of->d_values);
}

static void attend_head(const attention *of, const buffers *own, count_t sequence, count_t head) {
    count_t first_key = of->key_starts[sequence], keys = of->key_starts[sequence + 1] - first_key;
    count_t first = of->query_starts[sequence], queries = of->query_starts[sequence + 1] - first;
    count_t column = head * of->head_width;
    query_block block = {of, own, head, .key_offset = column};
    if (of->key_rows)
        block.key_rows = of->key_rows + first_key;
    else
        block.key_offset += first_key * of->key_stride;
    for (count_t key = 0; of->d_keys && key < keys; key++)
        for (count_t at = 0; at < of->head_width; at += LANES) {
            count_t place = block.key_offset + key * of->key_stride + at;
            store_some(of->d_keys + place, splat(0), of->head_width - at);
            store_some(of->d_values + place, splat(0), of->head_width - at);
        }
    for (count_t part = 0, parts = parts_of(queries, BLOCK_QUERIES); part < parts; part++) {
        span rows = part_of(queries, TILE_ROWS, part, parts);
        block.first_query = first + rows.begin, block.queries = rows.end - rows.begin;
        block.query_offset = block.first_query * of->query_stride + column;
        block.mixed_offset = block.first_query * of->heads * of->head_width + column;
        count_t before = block.seen;
        if (!of->visible) block.seen = keys;
        for (count_t query = 0; of->visible && query < block.queries; query++)
            block.seen = most(block.seen, keys_seen(&block, query));
        block.sees_more = block.seen > before;
        if (of->d_keys)
            block_backward(&block);
        else
            (queries == 1 && !of->rate ? query_forward : block_forward)(&block);
    }
}

static void attend_task(const void *shared, count_t task) {
    const attention *of = shared;
    buffers own = {of->scratch + task * task_size(of), .stride = weights_stride(of)};
    own.d_weights = own.weights + BLOCK_QUERIES * own.stride;
    for (int slot = 0; slot < 4; slot++)
        own.factors[slot] = own.d_weights + BLOCK_QUERIES * own.stride + slot * factor_size(of);
    span items = part_of(of->sequences * of->heads, 1, task, of->tasks);
    for (count_t item = items.begin; item < items.end; item++)
        attend_head(of, &own, item / of->heads, item % of->heads);
}

EXPORT void attend(count_t threads, const attention *of) {
    run_tasks(threads, of->tasks, attend_task, of);
}
