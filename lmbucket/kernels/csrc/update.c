/* The gradient's norm, and updates that clip, step and zero the gradient in one pass. */
#include "team.h"

#define CHUNK 4096
#define PARTIAL_SUMS 64

typedef struct {
    parameter param;
    double *partial_sums;
    update_rule rule;
} update;

INLINE count_t chunk_size(const parameter *param) { return param->ids ? param->width : CHUNK; }

INLINE count_t chunk_count(const parameter *param) {
    return ceil_div(param->size, chunk_size(param));
}

INLINE span chunk_at(const parameter *param, count_t chunk) {
    if (param->ids)
        return (span){param->ids[chunk] * param->width, (param->ids[chunk] + 1) * param->width};
    return (span){chunk * CHUNK, min(param->size, (chunk + 1) * CHUNK)};
}

static void add_squares(const void *shared, span parts) {
    const update *job = shared;
    for (count_t part = parts.begin; part < parts.end; part++) {
        span chunks = part_of(chunk_count(&job->param), 1, part, PARTIAL_SUMS);
        for (count_t chunk = chunks.begin; chunk < chunks.end; chunk++) {
            span values = chunk_at(&job->param, chunk);
            vec sums[4] = {{0}};
            for (count_t at = values.begin; at < values.end; at += 4 * LANES)
                UNROLLED for (int n = 0; n < 4; n++) {
                    vec value = load_up_to(job->param.gradient + at + n * LANES,
                                           values.end - at - n * LANES);
                    sums[n] += value * value;
                }
            job->partial_sums[part] += lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
        }
    }
}

double sum_of_squares(count_t threads, const parameter *param) {
    double parts[PARTIAL_SUMS] = {0}, total = 0;
    run_spans(threads, PARTIAL_SUMS, param->size / PARTIAL_SUMS / 4, add_squares,
              &(update){*param, parts});
    for (int part = 0; part < PARTIAL_SUMS; part++) total += parts[part];
    return total;
}

#define FOR_EACH_VECTOR                                                \
    for (count_t chunk = chunks.begin; chunk < chunks.end; chunk++)    \
        for (count_t at = chunk_at(&job.param, chunk).begin,           \
                     remaining = chunk_at(&job.param, chunk).end - at; \
             remaining > 0; at += LANES, remaining -= LANES)
#define GET(array) load_up_to(job.param.array + at, remaining)
#define PUT(array, value) store_up_to(job.param.array + at, value, remaining)

#define GRADIENT (rule.clip * GET(gradient) + rule.decay * GET(weight))

static void sgd_span(const void *shared, span chunks) {
    update job = *(const update *)shared;
    update_rule rule = job.rule;
    FOR_EACH_VECTOR {
        vec change = -rule.rate * GRADIENT;
        if (job.param.mean) {
            change += rule.beta1 * GET(mean);
            PUT(mean, change);
        }
        PUT(weight, rule.shrink * GET(weight) + change);
        if (!rule.keeps_gradient) PUT(gradient, splat(0));
    }
}

void sgd_update(count_t threads, const parameter *param, const update_rule *rule) {
    run_spans(threads, chunk_count(param), chunk_size(param), sgd_span,
              &(update){*param, NULL, *rule});
}

static void adam_span(const void *shared, span chunks) {
    update job = *(const update *)shared;
    update_rule rule = job.rule;
    FOR_EACH_VECTOR {
        /* Most rows of a large embedding have no gradient, and many never had one. What stays
           zero is not written again, since the memory's bandwidth is the cost. */
        int had_gradient = !is_zero(GET(gradient));
        if (!had_gradient && !rule.decay && is_zero(GET(mean)) && is_zero(GET(variance))) {
            PUT(weight, rule.shrink * GET(weight));
            continue;
        }
        vec gradient = GRADIENT;
        vec mean = rule.beta1 * GET(mean) + (1 - rule.beta1) * gradient;
        vec variance = rule.beta2 * GET(variance) + (1 - rule.beta2) * gradient * gradient;
        PUT(weight,
            rule.shrink * GET(weight) - rule.rate * mean / (vec_sqrt(variance) + rule.epsilon));
        PUT(mean, mean);
        PUT(variance, variance);
        if (had_gradient && !rule.keeps_gradient) PUT(gradient, splat(0));
    }
}

void adam_update(count_t threads, const parameter *param, const update_rule *rule) {
    run_spans(threads, chunk_count(param), chunk_size(param), adam_span,
              &(update){*param, NULL, *rule});
}
