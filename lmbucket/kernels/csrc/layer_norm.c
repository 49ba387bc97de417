/* Dropout, the residual sum and LayerNorm or RMSNorm, in one visit to each row. */
#include <math.h>

#include "dropout.h"
#include "team.h"

#define ROW_GROUPS 16 /* each sums its own rows for the gradients of gamma and beta */
#define MIN_PARALLEL_WORK 16384 /* values */

#define FOR_EACH_VECTOR \
    for (count_t at = 0, remaining = norm.width; remaining > 0; at += LANES, remaining -= LANES)
#define GET(array) load_up_to((array) + at, remaining)
#define PUT(array, value) store_up_to((array) + at, value, remaining)

INLINE const float *normalised_rows(const layer_norm *norm) {
    return norm->of_residual ? norm->residual : norm->branch;
}

static void normalise_span(const void *shared, span rows) {
    layer_norm norm = *(const layer_norm *)shared;
    dropout_mask mask = make_dropout_mask(norm.rate, norm.seed);
    for (count_t row = rows.begin; row < rows.end; row++) {
        count_t start = row * norm.width;
        float *sum = norm.branch + start;
        vec total = {0}, squares = {0};
        FOR_EACH_VECTOR {
            vec value = GET(sum) * mask_at(mask, start + at);
            if (norm.residual) value += GET(norm.residual + start);
            PUT(sum, value);
            total += value;
        }
        const float *input = normalised_rows(&norm) + start;
        if (norm.of_residual) {
            total = splat(0);
            FOR_EACH_VECTOR total += GET(input);
        }
        float mean = norm.rms ? 0 : lane_sum(total) / norm.width;
        norm.means[row] = mean;
        FOR_EACH_VECTOR {
            vec centred = where(first_lanes(remaining), GET(input) - mean, splat(0));
            squares += centred * centred;
        }
        float inverse_std = 1 / sqrtf(lane_sum(squares) / norm.width + norm.epsilon);
        norm.inverse_stds[row] = inverse_std;
        FOR_EACH_VECTOR {
            vec beta = norm.beta ? GET(norm.beta) : splat(0);
            PUT(norm.out + start, (GET(input) - mean) * inverse_std * GET(norm.gamma) + beta);
        }
    }
}

void layer_norm_forward(count_t threads, const layer_norm *norm) {
    run_spans(threads, norm->rows, norm->width, normalise_span, norm);
}

count_t layer_norm_scratch_size(count_t width) {
    return ROW_GROUPS * 2 * round_up(width, LANES);
}

typedef struct {
    layer_norm norm;
    layer_norm_gradients back;
} backward_job;

static void group_backward(const void *shared, count_t group) {
    layer_norm norm = ((const backward_job *)shared)->norm;
    layer_norm_gradients back = ((const backward_job *)shared)->back;
    count_t padded = round_up(norm.width, LANES);
    float *d_gamma = back.scratch + group * 2 * padded, *d_beta = d_gamma + padded;
    memset(d_gamma, 0, 2 * padded * sizeof(float));
    dropout_mask mask = make_dropout_mask(norm.rate, norm.seed);
    span rows = part_of(norm.rows, 1, group, ROW_GROUPS);
    for (count_t row = rows.begin; row < rows.end; row++) {
        count_t start = row * norm.width;
        float mean = norm.means[row], inverse_std = norm.inverse_stds[row];
        const float *input = normalised_rows(&norm) + start;
        vec total = {0}, dot = {0};
        FOR_EACH_VECTOR {
            vec d_out = GET(back.d_out + start);
            vec normalised = (GET(input) - mean) * inverse_std;
            store(d_gamma + at, load(d_gamma + at) + d_out * normalised);
            store(d_beta + at, load(d_beta + at) + d_out);
            total += d_out * GET(norm.gamma);
            dot += d_out * GET(norm.gamma) * normalised;
        }
        float shift = norm.rms ? 0 : lane_sum(total) / norm.width;
        float scale = lane_sum(dot) / norm.width * inverse_std;
        FOR_EACH_VECTOR {
            vec d_input = GET(back.d_out + start) * GET(norm.gamma) - shift;
            d_input = (d_input - (GET(input) - mean) * scale) * inverse_std;
            vec d_carried = back.d_carried ? GET(back.d_carried + start) : splat(0);
            if (back.d_carried) d_input += d_carried;
            vec d_sum = norm.of_residual ? d_carried : d_input;
            PUT(back.d_residual + start, d_input);
            PUT(back.d_branch + start, d_sum * mask_at(mask, start + at));
        }
    }
}

void layer_norm_backward(count_t threads, const layer_norm *forward,
                         const layer_norm_gradients *back) {
    layer_norm norm = *forward;
    if (norm.rows * norm.width < MIN_PARALLEL_WORK) threads = 1;
    run_tasks(threads, ROW_GROUPS, group_backward, &(backward_job){norm, *back});
    count_t padded = round_up(norm.width, LANES);
    const float *end = back->scratch + ROW_GROUPS * 2 * padded;
    for (const float *group_sums = back->scratch; group_sums < end; group_sums += 2 * padded)
        FOR_EACH_VECTOR {
            add_up_to(back->d_gamma + at, load(group_sums + at), remaining);
            if (back->d_beta)
                add_up_to(back->d_beta + at, load(group_sums + padded + at), remaining);
        }
}
