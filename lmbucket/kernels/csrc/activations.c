/* A Transformer's activations, each with its slope, which is all that the backward pass needs. */
#include "tile.h"

/* Returns the activation of x, and writes its derivative to `slope`. */
typedef vec activation_function(vec x, vec *slope);

/* x times the normal distribution function, whose tail is the density times a polynomial
   (Abramowitz and Stegun, 26.2.17; the error is below 1e-7). */
static inline vec gelu(vec x, vec *slope) {
    vec density = 0.39894228f * vec_exp(-0.5f * x * x);
    vec t = 1.0f / (1.0f + 0.2316419f * vec_max(-x, x));
    vec series = 1.330274429f * t - 1.821255978f;
    series = series * t + 1.781477937f;
    series = series * t - 0.356563782f;
    series = series * t + 0.319381530f;
    vec tail = density * t * series;
    vec cdf = where(x < 0, tail, 1.0f - tail);
    *slope = cdf + x * density;
    return x * cdf;
}

/* GPT-2's approximation, with (1 + tanh(y)) / 2 written as sigmoid(2 y). */
static inline vec approx_gelu(vec x, vec *slope) {
    const float linear = 2 * 0.79788456f, cubic = linear * 0.044715f;
    vec gate = sigmoid(x * (linear + cubic * x * x));
    *slope = gate + x * gate * (1.0f - gate) * (linear + 3 * cubic * x * x);
    return x * gate;
}

static inline vec relu(vec x, vec *slope) {
    *slope = where(x > 0, splat(1), splat(0));
    return vec_max(splat(0), x);
}

static inline vec silu(vec x, vec *slope) {
    vec gate = sigmoid(x);
    *slope = gate + x * gate * (1.0f - gate);
    return x * gate;
}

/* One pass over a tile's results. With no `function`, they are multiplied by the slopes. */
INLINE void apply(activation_function *function, const tile *done, float *slopes) {
    float *out = done->out;
    count_t rows = done->in.rows, stride = done->out_stride, columns = done->columns;
    for (count_t column = 0; column < columns; column += LANES)
        for (count_t at = column, remaining = columns - column; at < rows * stride; at += stride) {
            vec x = load_up_to(out + at, remaining), slope = {0};
            x = function ? function(x, &slope) : x * load_up_to(slopes + at, remaining);
            store_up_to(out + at, x, remaining);
            if (slopes && function) store_up_to(slopes + at, slope, remaining);
        }
}

/* The switch has no default, so that the compiler names an activation that lacks its case. */
void activate(const tile *done, float *slopes) {
    switch ((enum activation)done->activation) {
    case ACTIVATION_IDENTITY:
    case ACTIVATION_TANH: return; /* finish.h has applied these */
    case ACTIVATION_BY_SLOPES: return apply(NULL, done, slopes);
    case ACTIVATION_GELU: return apply(gelu, done, slopes);
    case ACTIVATION_APPROX_GELU: return apply(approx_gelu, done, slopes);
    case ACTIVATION_RELU: return apply(relu, done, slopes);
    case ACTIVATION_SILU: return apply(silu, done, slopes);
    }
}
