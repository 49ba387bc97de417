/* A Transformer's activations, each with its slope, which is all that the backward pass needs. */
#include "tile.h"

/* x times the normal distribution function, whose tail is the density times a polynomial
   (Abramowitz and Stegun, 26.2.17; the error is below 1e-7). */
INLINE vec gelu(vec x, vec *slope) {
    vec density = 0.39894228f * exponential(-0.5f * x * x);
    vec t = 1.0f / (1.0f + 0.2316419f * larger(-x, x));
    vec series = 1.330274429f * t - 1.821255978f;
    series = series * t + 1.781477937f;
    series = series * t - 0.356563782f;
    series = series * t + 0.319381530f;
    vec tail = density * t * series, below = choose(x < 0, tail, 1.0f - tail);
    *slope = below + x * density;
    return x * below;
}

/* GPT-2's approximation, with (1 + tanh(y)) / 2 written as sigmoid(2 y). */
INLINE vec tanh_gelu(vec x, vec *slope) {
    const float linear = 2 * 0.79788456f, cubic = linear * 0.044715f;
    vec gate = sigmoid(x * (linear + cubic * x * x));
    *slope = gate + x * gate * (1.0f - gate) * (linear + 3 * cubic * x * x);
    return x * gate;
}

INLINE vec relu(vec x, vec *slope) {
    *slope = choose(x > 0, splat(1), splat(0));
    return larger(splat(0), x);
}

INLINE void activate_as(int activation, const tile *done, float *slopes) {
    float *out = done->out;
    count_t rows = done->in.rows, stride = done->out_stride, columns = done->columns;
    for (count_t column = 0; column < columns; column += LANES)
        for (count_t at = column, left = columns - column; at < rows * stride; at += stride) {
            vec x = load_some(out + at, left), slope = {0};
            x = activation == GELU        ? gelu(x, &slope)
                : activation == TANH_GELU ? tanh_gelu(x, &slope)
                : activation == RELU      ? relu(x, &slope)
                                          : x * load_some(slopes + at, left);
            store_some(out + at, x, left);
            if (slopes && activation != BY_SLOPES) store_some(slopes + at, slope, left);
        }
}

void activate(const tile *done, float *slopes) {
    switch (done->activation) {
    case GELU: return activate_as(GELU, done, slopes);
    case TANH_GELU: return activate_as(TANH_GELU, done, slopes);
    case RELU: return activate_as(RELU, done, slopes);
    default: return activate_as(BY_SLOPES, done, slopes);
    }
}
