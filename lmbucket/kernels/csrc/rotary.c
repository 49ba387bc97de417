/* Rotary positions for each head of some queries or keys, after any RMSNorm of that head. */
#include <math.h>

#include "team.h"

#define FOR_EACH_VECTOR(width) \
    for (count_t at = 0, remaining = (width); remaining > 0; at += LANES, remaining -= LANES)
#define GET(array) load_up_to((array) + at, remaining)
#define PUT(array, value) store_up_to((array) + at, value, remaining)

/* Feature n and feature n + pairs turn together. The opposite direction is the backward pass. */
INLINE void turn(float *head, const float *turns, count_t pairs, float direction) {
    FOR_EACH_VECTOR(pairs) {
        vec cosine = GET(turns), sine = GET(turns + pairs) * direction;
        vec first = GET(head), second = GET(head + pairs);
        PUT(head, vec_fma(first, cosine, -second * sine));
        PUT(head + pairs, vec_fma(second, cosine, first * sine));
    }
}

INLINE void normalise(const rotation *job, float *head, count_t number) {
    count_t width = job->head_width;
    vec squares = {0};
    FOR_EACH_VECTOR(width) squares += GET(head) * GET(head);
    float inverse_rms = 1 / sqrtf(lane_sum(squares) / width + job->epsilon);
    if (job->inverse_rms) job->inverse_rms[number] = inverse_rms;
    FOR_EACH_VECTOR(width) {
        vec normalised = GET(head) * inverse_rms;
        if (job->normalised) PUT(job->normalised + number * width, normalised);
        PUT(head, normalised * GET(job->gamma));
    }
}

INLINE void normalise_backward(const rotation *job, float *d_head, count_t number) {
    count_t width = job->head_width;
    float *normalised = job->normalised + number * width;
    vec dot = {0};
    FOR_EACH_VECTOR(width) dot += GET(d_head) * GET(job->gamma) * GET(normalised);
    float along = lane_sum(dot) / width, inverse_rms = job->inverse_rms[number];
    FOR_EACH_VECTOR(width) {
        vec d_out = GET(d_head);
        PUT(d_head, (d_out * GET(job->gamma) - GET(normalised) * along) * inverse_rms);
        PUT(normalised, d_out * GET(normalised));
    }
}

static void rotate_span(const void *shared, span tokens) {
    const rotation job = *(const rotation *)shared;
    for (count_t token = tokens.begin; token < tokens.end; token++)
        for (count_t head = 0; head < job.heads; head++) {
            float *values = job.values + token * job.stride + head * job.head_width;
            const float *turns = job.turns + token * 2 * job.pairs;
            count_t number = token * job.heads + head;
            if (job.backward) {
                turn(values, turns, job.pairs, -1);
                if (job.gamma) normalise_backward(&job, values, number);
            } else {
                if (job.gamma) normalise(&job, values, number);
                turn(values, turns, job.pairs, 1);
            }
        }
}

void rotate(count_t threads, const rotation *job) {
    run_spans(threads, job->tokens, job->heads * job->head_width, rotate_span, job);
}
