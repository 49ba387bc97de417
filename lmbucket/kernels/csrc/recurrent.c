/* The time loop of a recurrent layer over packed tokens, forward and backward.
   The products over all tokens at once are the caller's. */
#include "product.h"

/* The limits within which each thread takes rows of its own; see run_time_loop. */
#define MAX_WEIGHT_CELLS (1 << 19)
#define MIN_ROWS_PER_THREAD 8

/* Some of the rows at one step. */
typedef struct {
    const recurrent_layer *layer;
    count_t first_row, rows;
    count_t token;          /* the first one's */
    count_t now, before;    /* where it stands in a history, and stood a step before */
    float *d_before;        /* its `d_outputs` a step before, or else its `d_first` */
} time_step;

static count_t rows_at(const recurrent_layer *layer, count_t step, span rows) {
    count_t all = step < layer->steps ? layer->starts[step + 1] - layer->starts[step] : 0;
    return max(0, min(all, rows.end) - rows.begin);
}

static time_step step_at(const recurrent_layer *layer, count_t step, span rows) {
    const count_t *starts = layer->starts, first_states = starts[1];
    time_step at = {layer, rows.begin, rows_at(layer, step, rows)};
    at.token = starts[step] + rows.begin;
    at.now = first_states + at.token;
    at.before = (step ? first_states + starts[step - 1] : 0) + rows.begin;
    if (step && layer->d_outputs)
        at.d_before = layer->d_outputs + (at.before - first_states) * layer->width;
    if (!step && layer->d_first) at.d_before = layer->d_first + rows.begin * layer->width;
    return at;
}

#define FOR_EACH_UNIT \
    for (count_t unit = 0, remaining = hidden; remaining > 0; unit += LANES, remaining -= LANES)
#define GET(row) load_up_to((row) + unit, remaining)
#define PUT(row, value) store_up_to((row) + unit, value, remaining)

/* Short loops, so that the long chains of many units overlap. */
INLINE void apply_sigmoid(float *values, const float *addend, count_t hidden) {
    FOR_EACH_UNIT PUT(values, sigmoid(addend ? GET(values) + GET(addend) : GET(values)));
}

static void lstm_forward(const void *job, span rows) {
    const time_step *at = job;
    const recurrent_layer *layer = at->layer;
    count_t hidden = layer->hidden;
    for (count_t row = rows.begin; row < rows.end; row++) {
        float *in = layer->gates + (at->token + row) * 4 * hidden;
        float *forget = in + hidden, *candidate = forget + hidden, *out = candidate + hidden;
        const float *cell_before = layer->cells + (at->before + row) * hidden;
        float *cell = layer->cells + (at->now + row) * hidden;
        float *output = layer->projection ? layer->unprojected + (at->token + row) * hidden
                                          : layer->outputs + (at->now + row) * hidden;
        apply_sigmoid(in, NULL, 2 * hidden);
        FOR_EACH_UNIT PUT(candidate, vec_tanh(GET(candidate)));
        apply_sigmoid(out, NULL, hidden);
        FOR_EACH_UNIT {
            vec now = GET(forget) * GET(cell_before) + GET(in) * GET(candidate);
            PUT(cell, now);
            PUT(output, GET(out) * vec_tanh(now));
        }
    }
}

static void lstm_backward(const void *job, span rows) {
    const time_step *at = job;
    const recurrent_layer *layer = at->layer;
    count_t hidden = layer->hidden;
    for (count_t row = rows.begin; row < rows.end; row++) {
        float *gates = layer->gates + (at->token + row) * 4 * hidden;
        const float *cell_before = layer->cells + (at->before + row) * hidden;
        const float *cell = layer->cells + (at->now + row) * hidden;
        count_t row_offset = (at->first_row + row) * hidden;
        const float *d_output = layer->projection ? layer->d_unprojected + row_offset
                                                  : layer->d_outputs + (at->token + row) * hidden;
        float *d_cell = layer->d_cells + row_offset;
        FOR_EACH_UNIT {
            vec in = GET(gates), forget = GET(gates + hidden), candidate = GET(gates + 2 * hidden);
            vec out = GET(gates + 3 * hidden), tanh_cell = vec_tanh(GET(cell));
            vec d_h = GET(d_output), d_c = d_h * out * (1.0f - tanh_cell * tanh_cell);
            d_c += GET(d_cell);
            PUT(d_cell, d_c * forget);
            PUT(gates, d_c * candidate * in * (1.0f - in));
            PUT(gates + hidden, d_c * GET(cell_before) * forget * (1.0f - forget));
            PUT(gates + 2 * hidden, d_c * in * (1.0f - candidate * candidate));
            PUT(gates + 3 * hidden, d_h * tanh_cell * out * (1.0f - out));
        }
    }
}

static void gru_forward(const void *job, span rows) {
    const time_step *at = job;
    const recurrent_layer *layer = at->layer;
    count_t hidden = layer->hidden;
    for (count_t row = rows.begin; row < rows.end; row++) {
        float *reset = layer->gates + (at->token + row) * 3 * hidden;
        float *update = reset + hidden, *candidate = update + hidden;
        const float *h2h_gates = layer->h2h_gates + (at->token + row) * 3 * hidden;
        const float *before = layer->outputs + (at->before + row) * hidden;
        float *output = layer->outputs + (at->now + row) * hidden;
        apply_sigmoid(reset, h2h_gates, 2 * hidden);
        FOR_EACH_UNIT {
            vec new_state = vec_tanh(GET(candidate) + GET(reset) * GET(h2h_gates + 2 * hidden));
            PUT(candidate, new_state);
            PUT(output, new_state + GET(update) * (GET(before) - new_state));
        }
    }
}

static void gru_backward(const void *job, span rows) {
    const time_step *at = job;
    const recurrent_layer *layer = at->layer;
    count_t hidden = layer->hidden;
    for (count_t row = rows.begin; row < rows.end; row++) {
        float *gates = layer->gates + (at->token + row) * 3 * hidden;
        float *h2h_gates = layer->h2h_gates + (at->token + row) * 3 * hidden;
        const float *before = layer->outputs + (at->before + row) * hidden;
        const float *d_output = layer->d_outputs + (at->token + row) * hidden;
        FOR_EACH_UNIT {
            vec reset = GET(gates), update = GET(gates + hidden);
            vec new_state = GET(gates + 2 * hidden);
            vec d_h = GET(d_output);
            vec d_candidate = d_h * (1.0f - update) * (1.0f - new_state * new_state);
            vec d_reset = d_candidate * GET(h2h_gates + 2 * hidden) * reset * (1.0f - reset);
            vec d_update = d_h * (GET(before) - new_state) * update * (1.0f - update);
            PUT(gates, d_reset);
            PUT(h2h_gates, d_reset);
            PUT(gates + hidden, d_update);
            PUT(h2h_gates + hidden, d_update);
            PUT(gates + 2 * hidden, d_candidate);
            PUT(h2h_gates + 2 * hidden, d_candidate * reset);
            if (at->d_before)
                add_up_to(at->d_before + row * hidden + unit, d_h * update, remaining);
        }
    }
}

INLINE vec where_positive(vec test, vec value) { return (vec)((ivec)value & ~(test <= 0)); }

static void relu_forward(const void *job, span rows) {
    const time_step *at = job;
    count_t hidden = at->layer->hidden;
    for (count_t row = rows.begin; row < rows.end; row++) {
        float *output = at->layer->outputs + (at->now + row) * hidden;
        FOR_EACH_UNIT PUT(output, where_positive(GET(output), GET(output)));
    }
}

/* The gradient of its one gate takes the place of the output's. */
static void rnn_backward(const void *job, span rows) {
    const time_step *at = job;
    count_t hidden = at->layer->hidden;
    for (count_t row = rows.begin; row < rows.end; row++) {
        const float *output = at->layer->outputs + (at->now + row) * hidden;
        float *d_output = at->layer->d_outputs + (at->token + row) * hidden;
        if (at->layer->cell == CELL_RNN_RELU)
            FOR_EACH_UNIT PUT(d_output, where_positive(GET(output), GET(d_output)));
        else
            FOR_EACH_UNIT PUT(d_output, GET(d_output) * (1.0f - GET(output) * GET(output)));
    }
}

static span_function *const FORWARD[] = {
    [CELL_LSTM] = lstm_forward,
    [CELL_GRU] = gru_forward,
    [CELL_RNN] = NULL, /* the product applies its tanh */
    [CELL_RNN_RELU] = relu_forward,
};
static span_function *const BACKWARD[] = {
    [CELL_LSTM] = lstm_backward,
    [CELL_GRU] = gru_backward,
    [CELL_RNN] = rnn_backward,
    [CELL_RNN_RELU] = rnn_backward,
};

static product dense(count_t rows, const float *left, const packed_matrix *right, float *out) {
    return (product){.rows = rows, .left = left, .left_stride = right->depth,
                     .right = right, .out = out, .out_stride = right->columns};
}

static void loop_forward(count_t threads, const recurrent_layer *layer, span rows) {
    count_t gates = layer->h2h_weight->columns, width = layer->width;
    for (count_t step = 0; step < layer->steps; step++) {
        time_step at = step_at(layer, step, rows);
        if (!at.rows) continue;
        int is_from_zeros = !step && layer->from_zeros;
        const float *before = is_from_zeros ? NULL : layer->outputs + at.before * width;
        product h2h =
            dense(at.rows, before, layer->h2h_weight, layer->h2h_gates + at.token * gates);
        h2h.add = layer->h2h_gates == layer->gates;
        h2h.bias = layer->h2h_bias;
        h2h.activation = layer->cell == CELL_RNN ? ACTIVATION_TANH : ACTIVATION_IDENTITY;
        multiply(threads, &h2h);
        if (FORWARD[layer->cell]) run_spans(threads, at.rows, 2 * gates, FORWARD[layer->cell], &at);
        if (!layer->projection) continue;
        product projected = dense(at.rows, layer->unprojected + at.token * layer->hidden,
                                  layer->projection, layer->outputs + at.now * width);
        multiply(threads, &projected);
    }
}

static void loop_backward(count_t threads, const recurrent_layer *layer, span rows) {
    count_t gates = layer->h2h_weight->depth;
    for (count_t step = layer->steps - 1; step >= 0; step--) {
        time_step at = step_at(layer, step, rows);
        if (!at.rows) continue;
        if (layer->projection) {
            product to_hidden = dense(at.rows, layer->d_outputs + at.token * layer->width,
                                      layer->projection,
                                      layer->d_unprojected + rows.begin * layer->hidden);
            multiply(threads, &to_hidden);
        }
        run_spans(threads, at.rows, 2 * gates, BACKWARD[layer->cell], &at);
        if (!at.d_before) break;
        product h2h =
            dense(at.rows, layer->h2h_gates + at.token * gates, layer->h2h_weight, at.d_before);
        h2h.add = 1;
        multiply(threads, &h2h);
    }
}

typedef void time_loop(count_t threads, const recurrent_layer *layer, span rows);

typedef struct {
    const recurrent_layer *layer;
    time_loop *loop;
    count_t groups;
} row_groups;

/* Where a group begins, so that all have about as many tokens. */
static count_t group_start(const row_groups *job, count_t group) {
    const recurrent_layer *layer = job->layer;
    count_t wanted = layer->starts[layer->steps] * group / job->groups, row = 0;
    for (count_t length = layer->steps, tokens = 0; row < layer->starts[1]; row++) {
        while (!rows_at(layer, length - 1, (span){row, row + 1})) length--;
        if (tokens + length / 2 >= wanted && group < job->groups) break;
        tokens += length;
    }
    return row;
}

static void loop_over_group(const void *shared, count_t group) {
    const row_groups *job = shared;
    job->loop(1, job->layer, (span){group_start(job, group), group_start(job, group + 1)});
}

/* Threads that take rows of their own never meet, but each must read all the weights at every
   step. So with few rows or large weights, they share each step instead. */
static void run_time_loop(count_t threads, const recurrent_layer *layer, time_loop *loop) {
    count_t rows = layer->starts[1];
    if (rows >= MIN_ROWS_PER_THREAD * threads &&
        packed_size(layer->h2h_weight) <= MAX_WEIGHT_CELLS)
        run_tasks(threads, threads, loop_over_group, &(row_groups){layer, loop, threads});
    else
        loop(threads, layer, (span){0, rows});
}

void recurrent_forward(count_t threads, const recurrent_layer *layer) {
    run_time_loop(threads, layer, loop_forward);
}

void recurrent_backward(count_t threads, const recurrent_layer *layer) {
    run_time_loop(threads, layer, loop_backward);
}

void recurrent_gates(count_t threads, const recurrent_layer *layer) {
    time_step at = step_at(layer, 0, (span){0, layer->starts[1]});
    span_function *const *functions = layer->d_outputs ? BACKWARD : FORWARD;
    run_spans(threads, at.rows, 8 * layer->hidden, functions[layer->cell], &at);
}
