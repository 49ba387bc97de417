/* Rows of scores over a vocabulary: normalising them, and drawing a word from each. */
#include <math.h>

#include "team.h"

#define CHUNK (16 * LANES) /* words whose probabilities are added up together */

typedef struct {
    count_t words;
    float *scores;
    float inverse_temperature;
    const double *quantiles;
    int32_t *drawn;
    float *log_sums;
} score_rows;

/* Lanes past the end are impossible words. */
INLINE vec scores_at(const float *scores, count_t at, count_t words) {
    if (words - at >= LANES) return load(scores + at);
    return where(first_lanes(words - at), load_masked(scores + at, words - at), splat(-INFINITY));
}

static float peak_of(const float *scores, count_t words) {
    vec peaks = splat(-INFINITY);
    for (count_t at = 0; at < words; at += LANES)
        peaks = vec_max(peaks, scores_at(scores, at, words));
    return lane_max(peaks);
}

/* Unnormalised probabilities, which are exactly 0 for an impossible word. */
INLINE vec weights_of(vec scores, float peak, float inverse_temperature) {
    vec shifted = (scores - peak) * inverse_temperature;
    return where(shifted < -87.0f, splat(0), vec_exp(shifted));
}

static float chunk_mass(const float *scores, count_t first, count_t words, float peak,
                        float inverse_temperature) {
    vec sums = {0};
    for (count_t at = first; at < min(words, first + CHUNK); at += LANES)
        sums += weights_of(scores_at(scores, at, words), peak, inverse_temperature);
    return lane_sum(sums);
}

static double total_mass(const float *scores, count_t words, float peak,
                         float inverse_temperature) {
    double total = 0;
    for (count_t at = 0; at < words; at += CHUNK)
        total += chunk_mass(scores, at, words, peak, inverse_temperature);
    return total;
}

static void normalize_rows(const void *shared, span rows) {
    const score_rows *job = shared;
    count_t words = job->words;
    for (count_t row = rows.begin; row < rows.end; row++) {
        float *scores = job->scores + row * words, peak = peak_of(scores, words);
        float log_sum = log(total_mass(scores, words, peak, 1));
        for (count_t at = 0; at < words; at++) scores[at] = scores[at] - peak - log_sum;
        if (job->log_sums) job->log_sums[row] = peak + log_sum;
    }
}

void log_softmax(count_t threads, count_t rows, count_t words, float *scores, float *log_sums) {
    score_rows job = {words, scores, .log_sums = log_sums};
    run_spans(threads, rows, words, normalize_rows, &job);
}

static count_t draw_word(const float *scores, count_t words, float inverse_temperature,
                         double quantile) {
    float peak = peak_of(scores, words);
    double wanted = quantile * total_mass(scores, words, peak, inverse_temperature), cumulative = 0;
    if (!isfinite(wanted)) return -1;
    count_t first = 0, drawn = -1;
    for (; first + CHUNK < words; first += CHUNK) {
        double next = cumulative + chunk_mass(scores, first, words, peak, inverse_temperature);
        if (next > wanted) break;
        cumulative = next;
    }
    /* Should rounding leave the quantile unreached, the chunk's last possible word is drawn. */
    for (count_t at = first; at < min(words, first + CHUNK) && cumulative <= wanted; at++) {
        float weight = weights_of(splat(scores[at]), peak, inverse_temperature)[0];
        if (weight > 0) {
            drawn = at;
            cumulative += weight;
        }
    }
    return drawn;
}

static void draw_rows(const void *shared, span rows) {
    const score_rows *job = shared;
    for (count_t row = rows.begin; row < rows.end; row++)
        job->drawn[row] = draw_word(job->scores + row * job->words, job->words,
                                    job->inverse_temperature, job->quantiles[row]);
}

void sample_categorical(count_t threads, count_t rows, count_t words, float *scores,
                        float inverse_temperature, const double *quantiles, int32_t *drawn) {
    run_spans(threads, rows, words, draw_rows,
              &(score_rows){words, scores, inverse_temperature, quantiles, drawn});
}
