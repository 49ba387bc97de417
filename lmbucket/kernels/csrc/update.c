/* The gradient's norm, and updates that clip, step and zero the gradient in one pass.

   `ids` names the only rows of `width` values that have a gradient; NULL means all `size` values. */
#include "team.h"

#define PIECE 4096
#define WORTH_THREADS 16384

INLINE count_t pieces_of(count_t size, count_t width, const int32_t *ids) {
    return ids ? size / width : parts_of(size, PIECE);
}

INLINE span piece_at(count_t piece, count_t size, count_t width, const int32_t *ids) {
    if (ids) return (span){ids[piece] * width, (ids[piece] + 1) * width};
    return (span){piece * PIECE, least(size, (piece + 1) * PIECE)};
}

double sum_of_squares(count_t threads, count_t size, count_t width, const int32_t *ids,
                      const float *gradient) {
    double parts[threads], total = 0;
    memset(parts, 0, sizeof parts);
#pragma omp parallel num_threads(threads) if (size > WORTH_THREADS)
    {
        WITHOUT_DENORMALS;
        span own = own_span(pieces_of(size, width, ids), 1);
        double part = 0;
        for (count_t piece = own.begin; piece < own.end; piece++) {
            span values = piece_at(piece, size, width, ids);
            vec sums[4] = {{0}};
            count_t at = values.begin;
            for (; at + 4 * LANES <= values.end; at += 4 * LANES)
                for (int n = 0; n < 4; n++) {
                    vec value = load(gradient + at + n * LANES);
                    sums[n] += value * value;
                }
            part += lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
            for (; at < values.end; at++) part += gradient[at] * gradient[at];
        }
        parts[omp_get_thread_num()] = part;
    }
    for (count_t thread = 0; thread < threads; thread++) total += parts[thread];
    return total;
}

void sgd_update(count_t threads, count_t size, count_t width, const int32_t *ids,
                float *restrict weight, float *restrict gradient, float step, float shrink) {
#pragma omp parallel num_threads(threads) if (size > WORTH_THREADS)
    {
        WITHOUT_DENORMALS;
        span own = own_span(pieces_of(size, width, ids), 1);
        for (count_t piece = own.begin; piece < own.end; piece++) {
            span values = piece_at(piece, size, width, ids);
            for (count_t at = values.begin; at < values.end; at++) {
                weight[at] = shrink * weight[at] - step * gradient[at];
                gradient[at] = 0;
            }
        }
    }
}

/* `step` and `epsilon` already hold the bias corrections. */
void adamw_update(count_t threads, count_t size, float *weight, float *gradient, float *mean,
                  float *variance, float clip, float step, float shrink, float beta1, float beta2,
                  float epsilon) {
#pragma omp parallel num_threads(threads) if (size > WORTH_THREADS)
    {
        WITHOUT_DENORMALS;
        span own = own_span(size, 16);
        for (count_t at = own.begin; at < own.end; at += LANES) {
            count_t left = own.end - at;
            vec g = clip * load_some(gradient + at, left, 0);
            vec m = beta1 * load_some(mean + at, left, 0) + (1 - beta1) * g;
            vec v = beta2 * load_some(variance + at, left, 0) + (1 - beta2) * g * g;
            vec w = shrink * load_some(weight + at, left, 0) - step * m / (root(v) + epsilon);
            store_some(mean + at, m, left);
            store_some(variance + at, v, left);
            store_some(weight + at, w, left);
            store_some(gradient + at, splat(0), left);
        }
    }
}
