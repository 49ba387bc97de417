/* All that Python may call or fill in: the one declaration of the kernels' interface.

   The C sources include this file through simd.h, which exports its functions. Python reads it
   through cffi when the package is built, so it holds declarations alone, and no directives.

   Arrays are dense and row-major unless they have a stride, which counts floats. Nothing here
   checks a shape or an id; the Python wrappers do. A field that Python leaves out is 0 or NULL.
   Python finds a constant by its spelling: "approx_gelu" is ACTIVATION_APPROX_GELU. The order
   of the constants means nothing. */

typedef int64_t count_t;

/* ---- The CPU and the build (cpu.c, tile.c) ---- */

/* Whether this CPU runs each build. Ask the portable one, which is safe to load anywhere. */
count_t runs_portable(void);
count_t runs_avx2(void);
count_t runs_avx512(void);

count_t cpu_has_bf16(void);

/* Whether this build multiplies bfloat16 in hardware here. */
count_t runs_bf16(void);

/* Whether this build may use AMX here. The first call asks the system for it. */
count_t runs_amx(void);

/* The name and version of the compiler that made this build. */
const char *compiler(void);

/* Returns whether VNNI is now in use. Tests turn it off, to run what other CPUs would. */
count_t use_vnni(count_t wanted);

/* ---- The matrix product (pack.c, unpack.c, product.c) ---- */

/* How a packed matrix is stored; formats.h has the details. */
enum format {
    FORMAT_FLOAT32,
    FORMAT_BF16,
    FORMAT_INT16,
    FORMAT_INT8,
    /* Values that fit 16 bits exactly, and are multiplied as float32: */
    FORMAT_FLOAT32_IN_BF16,
    FORMAT_FLOAT32_IN_FLOAT16,
    /* Only where `runs_amx`: */
    FORMAT_BF16_FOR_AMX,
    FORMAT_INT16_FOR_AMX,
};

enum activation {
    /* These are applied in a tile's registers, and give no slopes. */
    ACTIVATION_IDENTITY = 0,
    ACTIVATION_TANH,
    /* This multiplies by `slopes`, and so is the backward pass of all the others. */
    ACTIVATION_BY_SLOPES,
    /* Each of these has a function and a case in activations.c. */
    ACTIVATION_GELU,
    ACTIVATION_APPROX_GELU,
    ACTIVATION_RELU,
    ACTIVATION_SILU,
};

/* A product's right factor. Only the build that packed it can read it. */
typedef struct {
    count_t depth, columns; /* the depth is at least 1 */
    count_t format;         /* enum format */
    /* Panel after panel, each (depth in cells, its vectors * LANES), and any scales. They begin on
       a cache line. */
    float *cells;
    count_t packed_depth; /* unless 0, it was packed this deep, and only `depth` of that is used */
} packed_matrix;

/* The floats that `cells` must hold. */
count_t packed_size(const packed_matrix *matrix);

/* Cut at multiples of this, into parts that are at least as wide, a matrix is those matrices one
   after the other. */
enum { SLAB_COLUMNS = 1536 };

/* Whether FORMAT_FLOAT32_IN_BF16 or FORMAT_FLOAT32_IN_FLOAT16 holds all these values exactly. */
count_t holds_exactly(count_t format, const float *values, count_t count);

/* Fills `cells` from `source`, which is (columns, depth) if `transposed`. Unless `ids` is NULL,
   row n of the source is source[ids[n]]. */
void pack(count_t threads, const packed_matrix *matrix, const float *source, count_t transposed,
          const int32_t *ids);

/* Row n of `out` becomes column ids[n]. */
void unpack_columns(const packed_matrix *matrix, count_t count, const int32_t *ids, float *out);

/* out = activation(out, if added to, + left . right + bias) */
typedef struct {
    count_t rows;
    const float *left; /* (rows, depth); NULL stands for zeros */
    count_t left_stride;
    count_t left_transposed; /* it lies as (depth, rows), as in a weight's gradient */
    const packed_matrix *right;
    float *out; /* (rows, columns) */
    count_t out_stride, add;
    const float *bias;  /* (columns), or NULL */
    count_t activation; /* enum activation */
    /* With a transposed left factor, or NULL: */
    float *left_sums;          /* (rows): each row's sum is added, which is a bias's gradient */
    const float *depth_scales; /* (depth): the left factor is multiplied by these first */
    const struct softmax_rows *softmax; /* for output_layer.c alone; see product.h */
    float *slopes; /* laid out as `out`, or NULL: the activation's derivative */
} product;

void multiply(count_t threads, const product *job);

/* ---- Recurrent layers (recurrent.c) ---- */

enum cell { CELL_LSTM, CELL_GRU, CELL_RNN, CELL_RNN_RELU };

/* Rows are sorted longest first and tokens lie step after step: step t holds tokens
   starts[t]..starts[t + 1], one for each row that is still going. A *history* holds each row's
   first state and then each token's, so that every step finds the one before it in the same way.
   Gates are in Gluon's order. */
typedef struct {
    count_t cell; /* enum cell */
    count_t steps, hidden;
    count_t width;         /* of the output, which differs from `hidden` where it is projected */
    count_t from_zeros;    /* whether the first outputs are zeros, which saves a product */
    const count_t *starts; /* (steps + 1) */
    const float *h2h_bias;
    /* Transposed going forward, and plain going backward. The projection may be NULL. */
    const packed_matrix *h2h_weight, *projection;
    /* (tokens, gates * hidden). They come as the inputs' share, and become the gates' values, then
       their gradients. A GRU keeps the share of the step before apart, in `h2h_gates`; for the
       other cells that is `gates` again. A plain RNN's `gates` are the tokens of its `outputs`. */
    float *gates, *h2h_gates;
    float *outputs, *cells; /* histories */
    float *unprojected;     /* (tokens, hidden), with a projection */
    /* Backward alone: */
    float *d_outputs;     /* (tokens, width); what later steps send back is added */
    float *d_cells;       /* (rows, hidden): the last cells' gradient, and then the first ones' */
    float *d_unprojected; /* (rows, hidden), scratch */
    float *d_first;       /* (rows, width): the first outputs' gradient is added, unless NULL */
} recurrent_layer;

void recurrent_forward(count_t threads, const recurrent_layer *layer);
void recurrent_backward(count_t threads, const recurrent_layer *layer);
/* An LSTM's or a GRU's first step without its products. With `d_outputs` it goes backward. */
void recurrent_gates(count_t threads, const recurrent_layer *layer);

/* ---- Attention (attention.c) ---- */

typedef struct {
    count_t sequences, heads, head_width;
    count_t group;                            /* the heads that share each head of keys and values */
    count_t longest;                          /* the most keys in a sequence */
    const int32_t *query_starts, *key_starts; /* (sequences + 1) */
    const int32_t *key_rows; /* each key's and value's row; NULL, as learning needs, is in order */
    const int32_t *visible;  /* how many of its sequence's keys each query sees; NULL means all */
    const float *mask; /* (queries, longest) or NULL: 0 hides a key, and the rest scale weights */
    const float *queries, *keys, *values; /* a row holds every head's */
    count_t query_stride, key_stride;     /* the values' is the keys' */
    float *out;                           /* dense; going backward, it holds its gradient */
    float *d_queries, *d_keys, *d_values; /* at the same strides; NULL going forward */
    count_t tasks;                        /* that the sequences' heads are cut into */
    float *scratch;                       /* (tasks, attention_task_size) */
    count_t seed;
    float rate; /* of dropout on the weights */
} attention;

count_t attention_task_size(count_t longest, count_t head_width);
void attend(count_t threads, const attention *job);

/* ---- Rotary positions (rotary.c) ---- */

typedef struct {
    count_t tokens, heads, head_width;
    float *values;  /* (tokens, heads * head_width), in place; going backward, their gradient */
    count_t stride; /* of `values` */
    count_t backward;
    count_t pairs;      /* a head's first 2 * pairs features are turned */
    const float *turns; /* (tokens, 2 * pairs): the cosines, and then the sines */
    const float *gamma; /* (head_width), or NULL for no RMSNorm */
    float epsilon;
    /* For learning with an RMSNorm, or NULL. Going backward, `normalised` becomes each head's term
       of gamma's gradient. */
    float *normalised;  /* (tokens * heads, head_width) */
    float *inverse_rms; /* (tokens * heads) */
} rotation;

void rotate(count_t threads, const rotation *job);

/* ---- Dropout, a residual sum and layer normalisation (layer_norm.c) ---- */

typedef struct {
    count_t rows, width;
    float *branch;             /* comes in, and leaves as the sum: residual + dropout(branch) */
    const float *residual;     /* or NULL */
    const float *gamma, *beta; /* (width); beta may be NULL */
    float *out;
    float *means, *inverse_stds; /* (rows): the sum's mean, and one over its deviation */
    count_t seed;
    float rate, epsilon;
    count_t rms;         /* RMSNorm, which takes the mean to be 0 */
    count_t of_residual; /* normalises the residual in place of the sum, for a parallel branch */
} layer_norm;

typedef struct {
    const float *d_out;
    const float *d_carried; /* what reached the sum past the normalisation, or NULL */
    float *d_residual;      /* may be either of those */
    float *d_branch;
    float *d_gamma, *d_beta; /* added to; d_beta may be NULL */
    float *scratch;          /* layer_norm_scratch_size */
} layer_norm_gradients;

count_t layer_norm_scratch_size(count_t width);
void layer_norm_forward(count_t threads, const layer_norm *norm);
void layer_norm_backward(count_t threads, const layer_norm *forward,
                         const layer_norm_gradients *back);

/* ---- The output layer and its loss (output_layer.c) ---- */

typedef struct {
    count_t tokens;
    const float *features;       /* (tokens, width) */
    const int32_t *labels;       /* (tokens) */
    const float *label_logits;   /* (tokens), roughly; they serve as shifts */
    const packed_matrix *weight; /* transposed: (width, words) */
    const float *bias;           /* (words), or NULL */
    float *losses;               /* (tokens) */
    uint8_t *hits;               /* (tokens): whether the label had the top logit */
    float *scratch;              /* output_scratch_size */
    /* For learning, or NULL: row t of the logits' gradient is factors[t] * exponentials[t]. */
    float *exponentials, *factors;
    /* Or NULL: each label's own entry of that gradient, which is then zero in `exponentials`. In
       integers it would share a scale with entries far smaller, and round them away. */
    float *label_gradients;
    count_t stride; /* of `exponentials` */
    float scale;    /* of the loss whose gradient that is */
} output_block;

count_t output_scratch_size(const packed_matrix *weight, count_t tokens);
void output_layer(count_t threads, const output_block *block);

/* ---- The continuous cache (cache.c) ---- */

typedef struct {
    count_t tokens, earlier;   /* the columns are the earlier tokens, and then these */
    count_t size;              /* how many each token looks back over */
    const float *similarities; /* (tokens, earlier + tokens) */
    const int32_t *labels;     /* of each column */
    count_t theta_count;
    const float *thetas;
    float *probabilities; /* (tokens, theta_count); NaN for a token with none before it */
} cache_block;

void cache_probabilities(count_t threads, const cache_block *block);

/* ---- Distributions over words (distributions.c) ---- */

/* In place, on (rows, words) scores. `log_sums`, unless NULL, gets what is taken off each row. */
void log_softmax(count_t threads, count_t rows, count_t words, float *scores, float *log_sums);

/* For each row, the word at which the running sum of exp(inverse_temperature * score) passes that
   quantile of its total, or -1 if the scores are no distribution. */
void sample_categorical(count_t threads, count_t rows, count_t words, float *scores,
                        float inverse_temperature, const double *quantiles, int32_t *drawn);

/* ---- Passes over (rows, width) values (rows.c) ---- */

/* Unless `ids` is NULL, rows of the same id have the same mask. `to` may be `from`. */
void dropout(count_t threads, count_t rows, count_t width, const int32_t *ids, const float *from,
             float *to, float rate, count_t seed, count_t add);

/* to[n] = from[n] . table[ids[n]] */
void dot_rows(count_t threads, count_t rows, count_t width, const int32_t *ids, const float *from,
              const float *table, float *to);

/* Both passes of a gate: values[n], second_out[n] = values[n] * first[n], values[n] * second[n].
   `second_out` may be `second`. */
void multiply_both(count_t threads, count_t count, float *values, const float *first,
                   const float *second, float *second_out);

/* table[ids[n]] += values[n], on one thread since ids repeat. */
void add_rows(count_t rows, count_t width, const int32_t *ids, const float *values, float *table);

typedef struct {
    count_t rows, width;
    const float *values;
    count_t stride; /* of `values` */
    const int32_t *ids;
    float *table;
} row_copy;

/* table[ids] = values, on the calling thread. */
void put_rows(count_t threads, const row_copy *job);

/* ---- Optimizer steps (update.c) ---- */

typedef struct {
    count_t size;       /* the values that have a gradient */
    count_t width;      /* of a row, with `ids` */
    const int32_t *ids; /* the only rows that have a gradient; NULL means all */
    float *weight, *gradient;
    float *mean, *variance; /* Adam's moments. For SGD, `mean` is the velocity or NULL */
} parameter;

/* The gradient that counts is clip * gradient + decay * weight, and the weight is multiplied by
   `shrink` apart from that. Adam's `rate` and `epsilon` already hold its bias corrections. For
   SGD, `beta1` is the momentum. */
typedef struct {
    float clip, rate, shrink, decay, beta1, beta2, epsilon;
    count_t keeps_gradient; /* or else it is zeroed */
} update_rule;

/* Of the gradient. */
double sum_of_squares(count_t threads, const parameter *param);
void sgd_update(count_t threads, const parameter *param, const update_rule *rule);
void adam_update(count_t threads, const parameter *param, const update_rule *rule);

/* ---- Whole-word masking (word_choice.c) ---- */

typedef double (*random_function)(void *state);

typedef struct {
    count_t rows, width;
    /* (rows, width). Each token comes in as 0 if it is special, 1 if it begins a word and 2 if it
       continues one. It goes out as 1 if it is chosen, and otherwise as 0. */
    uint8_t *places;
    const int64_t *wanted; /* (rows): how many tokens to choose */
    count_t cap;           /* on a word that is taken although it does not fit */
    double mean_span;
    random_function draw; /* NumPy's own generator, and its state */
    void *state;
    void *scratch; /* word_choice_scratch_bytes */
} word_choice;

count_t word_choice_scratch_bytes(count_t width);
void choose_words(const word_choice *job);

/* ---- Replaying recorded calls (replay.c) ---- */

/* Any function above that takes the threads and one struct. */
typedef void (*kernel_function)(count_t threads, const void *job);

typedef struct {
    kernel_function kernel;
    const void *job;
} kernel_call;

void replay(count_t threads, count_t count, const kernel_call *calls);
