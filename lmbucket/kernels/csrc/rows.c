/* Cheap passes over rows of features. */
#include "noise.h"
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
    noise mask = noise_of(job.rate, job.seed);
    for (count_t row = rows.begin; row < rows.end; row++) {
        count_t place = (job.ids ? job.ids[row] : row) * job.width;
        for (count_t at = row * job.width, left = job.width; left > 0; at += LANES, left -= LANES) {
            vec value = load_some(job.from + at, left) * noise_at(mask, place + job.width - left);
            store_some(job.to + at, job.add ? load_some(job.to + at, left) + value : value, left);
        }
    }
}

/* With `ids`, rows of the same id have the same mask. `to` may be `from`. */
EXPORT void dropout(count_t threads, count_t rows, count_t width, const int32_t *ids,
                    const float *from, float *to, float rate, count_t seed, count_t add) {
    row_pass job = {width, ids, from, .to = to, rate, seed, add};
    run_spans(threads, rows, width, drop_span, &job);
}

static void dot_span(const void *shared, span rows) {
    row_pass job = *(const row_pass *)shared;
    for (count_t row = rows.begin; row < rows.end; row++) {
        const float *own = job.from + row * job.width, *other = job.table + job.ids[row] * job.width;
        vec sum = {0};
        for (count_t at = 0; at < job.width; at += LANES)
            sum += load_some(own + at, job.width - at) * load_some(other + at, job.width - at);
        job.to[row] = lane_sum(sum);
    }
}

/* to[n] = from[n] . table[ids[n]] */
EXPORT void dot_rows(count_t threads, count_t rows, count_t width, const int32_t *ids,
                     const float *from, const float *table, float *to) {
    run_spans(threads, rows, width, dot_span, &(row_pass){width, ids, from, table, to});
}

/* table[ids[n]] += values[n], on one thread since ids repeat. */
EXPORT void add_rows(count_t rows, count_t width, const int32_t *ids, const float *restrict values,
                     float *restrict table) {
    for (count_t row = 0; row < rows; row++)
        for (count_t at = 0; at < width; at++) table[ids[row] * width + at] += values[row * width + at];
}

typedef struct {
    count_t rows, width;
    const float *values;
    count_t stride; /* of `values` */
    const int32_t *ids;
    float *table;
} row_copy;

/* table[ids] = values, on the calling thread. */
EXPORT void put_rows(count_t threads, const row_copy *job) {
    for (count_t row = 0; row < job->rows; row++)
        memcpy(job->table + job->ids[row] * job->width, job->values + row * job->stride,
               job->width * sizeof(float));
}
