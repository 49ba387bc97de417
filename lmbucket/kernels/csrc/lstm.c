/* One LSTM layer over packed tokens, forward and backward.

   Rows are sorted longest first and tokens lie step after step: step t holds tokens
   starts[t]..starts[t + 1], one for each row that is still going. Gates are in Gluon's order
   (input, forget, candidate, output). Each thread owns a range of hidden units, and so a part of
   the recurrent weights that stays in its cache. */
#include "panel.h"
#include "team.h"

#define ROWS_AT_ONCE 48

typedef struct {
    count_t steps, input_size, hidden;
    const count_t *starts;               /* (steps + 1) */
    const float *input;                  /* (tokens, input_size) */
    const float *i2h_weight, *h2h_weight, *i2h_bias, *h2h_bias;
    const float *first_h, *first_c;      /* (rows, hidden), or NULL for zeros */
    float *gates;                        /* (tokens, 4 hidden); backward leaves their gradients */
    float *cells, *output, *previous;    /* (tokens, hidden); `previous` is h a step before */
    float *packed;                       /* 4 hidden * (hidden + 8) */
} lstm_layer;

typedef struct {
    const float *output;                 /* (tokens, hidden) */
    float *input;                        /* (tokens, input_size), overwritten */
    float *i2h_weight, *h2h_weight, *i2h_bias, *h2h_bias; /* added to */
    float *cell;                         /* (rows, hidden), scratch */
} lstm_gradients;

INLINE count_t rows_at(const lstm_layer *layer, count_t step) {
    return step < layer->steps ? layer->starts[step + 1] - layer->starts[step] : 0;
}

INLINE vec cell_before(const lstm_layer *layer, count_t step, count_t row, count_t unit) {
    count_t hidden = layer->hidden;
    const float *cells = step ? layer->cells + layer->starts[step - 1] * hidden : layer->first_c;
    return cells ? load_some(cells + row * hidden + unit, hidden - unit, 0) : splat(0);
}

/* out (rows, vectors * LANES) = a (rows, depth) . panel */
static __attribute__((noinline)) void panel_product(count_t rows, int vectors, count_t depth,
                                                    const float *a, const float *panel, float *out,
                                                    count_t out_stride) {
    for (count_t row = 0, taken; row < rows; row += taken) {
        taken = tile_rows(rows - row);
        any_tile(taken, depth, (strided){a + row * depth, depth, 1}, panel, 0,
                 out + row * out_stride, out_stride, vectors * LANES);
    }
}

/* Two panels for LANES units: their input and forget gates, then their candidate and output. */
static void pack_forward(const lstm_layer *layer, count_t unit) {
    count_t hidden = layer->hidden;
    for (int gate = 0; gate < 4; gate++) {
        float *to = layer->packed + (unit * 4 + gate / 2 * 2 * LANES) * hidden + gate % 2 * LANES;
        const float *from = layer->h2h_weight + (gate * hidden + unit) * hidden;
        pack_transposed(hidden, hidden - unit, from, hidden, to, 2 * LANES);
    }
}

static void step_forward(const lstm_layer *layer, count_t step, span rows, count_t unit) {
    count_t hidden = layer->hidden, left = hidden - unit, start = layer->starts[step];
    count_t going_on = rows_at(layer, step + 1), taken = rows.end - rows.begin;
    vec sums[ROWS_AT_ONCE][4];
    if (step || layer->first_h)
        for (int pair = 0; pair < 2; pair++)
            panel_product(taken, 2, hidden, layer->previous + (start + rows.begin) * hidden,
                          layer->packed + (unit * 4 + pair * 2 * LANES) * hidden,
                          (float *)&sums[0][pair * 2], 4 * LANES);
    else
        memset(sums, 0, taken * sizeof sums[0]);

    /* Short loops over rows, so that the long chains of many rows overlap. */
    for (int gate = 0; gate < 4; gate++) {
        count_t column = gate * hidden + unit;
        vec bias = load_some(layer->i2h_bias + column, left, 0) +
                   load_some(layer->h2h_bias + column, left, 0);
        float *at = layer->gates + (start + rows.begin) * 4 * hidden + column;
        for (count_t row = 0; row < taken; row++, at += 4 * hidden) {
            vec sum = sums[row][gate] + bias + load_some(at, left, 0);
            sums[row][gate] = gate == 2 ? hyperbolic_tangent(sum) : sigmoid(sum);
            store_some(at, sums[row][gate], left);
        }
    }
    for (count_t row = rows.begin; row < rows.end; row++) {
        const vec *gates = sums[row - rows.begin];
        vec cell = gates[1] * cell_before(layer, step, row, unit) + gates[0] * gates[2];
        vec output = gates[3] * hyperbolic_tangent(cell);
        store_some(layer->cells + (start + row) * hidden + unit, cell, left);
        store_some(layer->output + (start + row) * hidden + unit, output, left);
        if (row < going_on)
            store_some(layer->previous + (layer->starts[step + 1] + row) * hidden + unit, output, left);
    }
}

void lstm_forward(count_t threads, const lstm_layer *layer) {
    count_t hidden = layer->hidden, tokens = layer->starts[layer->steps];
    if (layer->first_h)
        memcpy(layer->previous, layer->first_h, rows_at(layer, 0) * hidden * sizeof(float));
#pragma omp parallel num_threads(threads)
    {
        WITHOUT_DENORMALS;
        team_product(PLAIN, TRANSPOSED, tokens, 4 * hidden, layer->input_size, layer->input,
                     layer->i2h_weight, 0, layer->gates);
        span units = own_span(hidden, LANES);
        for (count_t unit = units.begin; unit < units.end; unit += LANES) pack_forward(layer, unit);
        for (count_t step = 0; step < layer->steps; step++) {
#pragma omp barrier
            count_t rows = rows_at(layer, step);
            for (count_t row = 0; row < rows; row += ROWS_AT_ONCE)
                for (count_t unit = units.begin; unit < units.end; unit += LANES)
                    step_forward(layer, step, (span){row, least(rows, row + ROWS_AT_ONCE)}, unit);
        }
    }
}

/* `later` holds, two vectors to a row, what the next step sends back to these units. */
static void gates_backward(const lstm_layer *layer, const lstm_gradients *d, count_t step,
                           span rows, count_t unit, const vec *later) {
    count_t hidden = layer->hidden, left = hidden - unit, going_on = rows_at(layer, step + 1);
    vec d_bias[4] = {{0}};
    for (count_t row = rows.begin; row < rows.end; row++, later += 2) {
        count_t token = layer->starts[step] + row;
        float *gates = layer->gates + token * 4 * hidden + unit;
        float *carried = d->cell + row * hidden + unit;
        vec in = load_some(gates, left, 0), forget = load_some(gates + hidden, left, 0);
        vec candidate = load_some(gates + 2 * hidden, left, 0);
        vec out = load_some(gates + 3 * hidden, left, 0);
        vec squashed = hyperbolic_tangent(load_some(layer->cells + token * hidden + unit, left, 0));
        vec d_h = load_some(d->output + token * hidden + unit, left, 0), d_c = splat(0);
        if (row < going_on) d_h += *later, d_c = load_some(carried, left, 0);
        d_c += d_h * out * (1.0f - squashed * squashed);
        store_some(carried, d_c * forget, left);
        vec d_gates[4] = {
            d_c * candidate * in * (1.0f - in),
            d_c * cell_before(layer, step, row, unit) * forget * (1.0f - forget),
            d_c * in * (1.0f - candidate * candidate),
            d_h * squashed * out * (1.0f - out),
        };
        for (int gate = 0; gate < 4; gate++) {
            store_some(gates + gate * hidden, d_gates[gate], left);
            d_bias[gate] += d_gates[gate];
        }
    }
    for (int gate = 0; gate < 4; gate++) {
        float *both[] = {d->i2h_bias + gate * hidden + unit, d->h2h_bias + gate * hidden + unit};
        for (int which = 0; which < 2; which++)
            store_some(both[which], load_some(both[which], left, 0) + d_bias[gate], left);
    }
}

static void step_backward(const lstm_layer *layer, const lstm_gradients *d, count_t step,
                          span rows, count_t unit, int vectors) {
    count_t depth = 4 * layer->hidden, going_on = least(rows.end, rows_at(layer, step + 1));
    vec later[ROWS_AT_ONCE][2];
    if (going_on > rows.begin)
        panel_product(going_on - rows.begin, vectors, depth,
                      layer->gates + (layer->starts[step + 1] + rows.begin) * depth,
                      layer->packed + unit * depth, (float *)later, 2 * LANES);
    for (int vector = 0; vector < vectors; vector++)
        gates_backward(layer, d, step, rows, unit + vector * LANES, (vec *)later + vector);
}

void lstm_backward(count_t threads, const lstm_layer *layer, const lstm_gradients *d) {
    count_t hidden = layer->hidden, width = 4 * hidden, tokens = layer->starts[layer->steps];
#pragma omp parallel num_threads(threads)
    {
        WITHOUT_DENORMALS;
        span units = own_span(hidden, LANES);
        for (count_t unit = units.begin; unit < units.end; unit += 2 * LANES)
            pack_panel(width, least(2 * LANES, units.end - unit), layer->h2h_weight + unit, hidden,
                       layer->packed + unit * width);
        for (count_t step = layer->steps - 1; step >= 0; step--) {
            count_t rows = rows_at(layer, step);
            for (count_t row = 0; row < rows; row += ROWS_AT_ONCE)
                for (count_t unit = units.begin; unit < units.end; unit += 2 * LANES)
                    step_backward(layer, d, step, (span){row, least(rows, row + ROWS_AT_ONCE)},
                                  unit, 1 + (unit + LANES < units.end));
#pragma omp barrier
        }
        count_t zeros = layer->first_h ? 0 : rows_at(layer, 0);
        team_product(TRANSPOSED, PLAIN, width, hidden, tokens - zeros, layer->gates + zeros * width,
                     layer->previous + zeros * hidden, 1, d->h2h_weight);
        team_product(TRANSPOSED, PLAIN, width, layer->input_size, tokens, layer->gates,
                     layer->input, 1, d->i2h_weight);
        team_product(PLAIN, PLAIN, tokens, layer->input_size, width, layer->gates,
                     layer->i2h_weight, 0, d->input);
    }
}
