/* Cheap passes over rows of features. */
#include "dropout.h"
#include "team.h"

typedef struct {
    count_t width;
    const int32_t *ids;
    const float *from, *table;
    float *to;
    float rate;
    count_t seed, add;
} row_pass;

static void drop_span(const void *shared, span rows) {
    row_pass job = *(const row_pass *)shared;
    dropout_mask mask = make_dropout_mask(job.rate, job.seed);
    for (count_t row = rows.begin; row < rows.end; row++) {
        count_t place = (job.ids ? job.ids[row] : row) * job.width;
        for (count_t at = row * job.width, remaining = job.width; remaining > 0;
             at += LANES, remaining -= LANES) {
            vec value = load_up_to(job.from + at, remaining) *
                        mask_at(mask, place + job.width - remaining);
            if (job.add) value = load_up_to(job.to + at, remaining) + value;
            store_up_to(job.to + at, value, remaining);
        }
    }
}

void dropout(count_t threads, count_t rows, count_t width, const int32_t *ids,
             const float *from, float *to, float rate, count_t seed, count_t add) {
    row_pass job = {width, ids, from, .to = to, .rate = rate, .seed = seed, .add = add};
    run_spans(threads, rows, width, drop_span, &job);
}

static void dot_span(const void *shared, span rows) {
    row_pass job = *(const row_pass *)shared;
    for (count_t row = rows.begin; row < rows.end; row++) {
        const float *values = job.from + row * job.width;
        const float *table_row = job.table + job.ids[row] * job.width;
        vec sum = {0};
        for (count_t at = 0; at < job.width; at += LANES)
            sum += load_up_to(values + at, job.width - at) *
                   load_up_to(table_row + at, job.width - at);
        job.to[row] = lane_sum(sum);
    }
}

void dot_rows(count_t threads, count_t rows, count_t width, const int32_t *ids,
              const float *from, const float *table, float *to) {
    run_spans(threads, rows, width, dot_span, &(row_pass){width, ids, from, table, to});
}

void add_rows(count_t rows, count_t width, const int32_t *ids, const float *restrict values,
              float *restrict table) {
    for (count_t row = 0; row < rows; row++)
        for (count_t at = 0; at < width; at++)
            table[ids[row] * width + at] += values[row * width + at];
}

void put_rows(count_t threads, const row_copy *job) {
    for (count_t row = 0; row < job->rows; row++)
        memcpy(job->table + job->ids[row] * job->width, job->values + row * job->stride,
               job->width * sizeof(float));
}

typedef struct {
    float *values;
    const float *first, *second;
    float *second_out;
} two_products;

static void multiply_span(const void *shared, span items) {
    two_products job = *(const two_products *)shared;
    for (count_t at = items.begin; at < items.end; at += LANES) {
        count_t remaining = items.end - at;
        vec value = load_up_to(job.values + at, remaining);
        store_up_to(job.values + at, value * load_up_to(job.first + at, remaining), remaining);
        store_up_to(job.second_out + at, value * load_up_to(job.second + at, remaining), remaining);
    }
}

void multiply_both(count_t threads, count_t count, float *values, const float *first,
                   const float *second, float *second_out) {
    run_spans(threads, count, 1, multiply_span, &(two_products){values, first, second, second_out});
}
