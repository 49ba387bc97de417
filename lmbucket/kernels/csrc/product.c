/* Cuts a product into tasks for the threads, blocks for the cache and tiles for the registers. */
#include <unistd.h>

#include "tile.h"

#define BLOCK_DEPTH 512 /* cells */
#define TASK_ROWS 96
#define FEW_ROWS 48           /* with fewer for each thread, threads take columns instead */
#define WORTH_THREADS 400000  /* multiply-adds */
#define STRIP_ROWS (LANES / TILE_ROWS * TILE_ROWS) /* of a transposed factor, in one vector */
#define STRIPS (48 / STRIP_ROWS)
#define FETCH_AHEAD 16 /* rows of a transposed factor */

/* How many cells of the right factor stay in the second-level cache beside what streams by. */
static count_t block_cells = 1 << 16;
#define SAFE_CELLS (80 << 10) /* stay there even when another thread shares the core */
#define UNCUT_CELLS (112 << 10) /* crowd it, which costs less than reading the left factor twice */

__attribute__((constructor)) static void size_blocks(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    count_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (bytes > 0) block_cells = bytes / 2 / sizeof(float);
#endif
}

static count_t depth_blocks(const product *work) {
    return work->left ? parts_of(cells_of(work->right->depth, work->right->bf16), BLOCK_DEPTH) : 1;
}

static count_t column_blocks(const product *work, count_t panels) {
    if (work->rows == 1) return 1; /* nothing is read twice */
    count_t deep = parts_of(cells_of(work->right->depth, work->right->bf16), depth_blocks(work));
    if (panels * TILE_COLUMNS * deep <= least(UNCUT_CELLS, 2 * block_cells)) return 1;
    /* A transposed left factor is gathered again for each block, which outweighs that. */
    count_t cells = work->left_transposed ? block_cells : least(block_cells, SAFE_CELLS);
    return parts_of(panels, most(1, cells / (deep * TILE_COLUMNS)));
}

/* Some panels, over some of the depth. */
typedef struct {
    const product *work;
    span panels, cells;
    int is_last;       /* of the depth, so that the tiles are finished */
    count_t first_row; /* which `out` stands at, in the first of these panels */
    float *out;
} block;

/* Whether the block has so many panels from `first` on, with no column missing. */
static int are_whole(const block *part, count_t first, count_t count) {
    const packed_matrix *right = part->work->right;
    count_t end = (first + count) * TILE_COLUMNS;
    return first + count <= part->panels.end && end <= right->columns &&
           panel_start(right, first + count) == end;
}

/* `each` already says where these rows of the left factor lie. */
static void sweep_panels(const block *part, tile *each, count_t row, count_t rows) {
    const product *work = part->work;
    const packed_matrix *right = work->right;
    count_t deep = cells_of(right->depth, right->bf16);
    each->cells = part->cells.end - part->cells.begin;
    each->out = part->out + (row - part->first_row) * work->out_stride;
    each->out_stride = work->out_stride;
    each->add = work->add || part->cells.begin;
    each->activation = part->is_last ? work->activation : IDENTITY;
    if (work->softmax) {
        const softmax_rows *all = work->softmax;
        each->softmax = (softmax_rows){all->shifts + row, all->peaks + row, all->sums + row};
    }
    count_t start = panel_start(right, part->panels.begin);
    count_t panel = part->panels.begin;
    while (panel < part->panels.end) {
        count_t width = panel_start(right, panel + 1) - start;
        each->panel = right->cells + start * deep + part->cells.begin * width;
        each->columns = least(width, right->columns - start);
        each->bias = part->is_last && work->bias ? work->bias + start : NULL;
        int abreast = rows == 1 && !right->bf16 && are_whole(part, panel, SIDE_PANELS);
        if (abreast)
            run_row_tiles(each, width * deep);
        else
            TILES[WITH_BF16 && right->bf16][rows - 1][width / LANES - 1](each);
        for (count_t end = panel + (abreast ? SIDE_PANELS : 1); panel < end; panel++) {
            if (each->activation >= GELU)
                activate(each, rows, work->slopes ? work->slopes + (each->out - work->out) : NULL);
            each->out += width, start += width;
        }
    }
}

static void sweep_rows(const block *part, span rows) {
    const product *work = part->work;
    count_t bf16 = WITH_BF16 && work->right->bf16, first = part->cells.begin << bf16;
    count_t depth = least(part->cells.end << bf16, work->right->depth) - first;
    _Alignas(64) float paired[TILE_ROWS][WITH_BF16 ? BLOCK_DEPTH + LANES : 1];
    for (count_t row = rows.begin, taken; row < rows.end; row += taken) {
        /* Even tiles, since a last one of a row or two would wait on its own sums. */
        count_t left = rows.end - row;
        taken = left > 4 * TILE_ROWS ? TILE_ROWS : parts_of(left, parts_of(left, TILE_ROWS));
        tile each = {.row_stride = work->left_stride, .depth_stride = 1};
        if (work->left) each.left = work->left + row * work->left_stride + first;
        if (bf16) {
            for (count_t own = 0; own < taken; own++)
                for (count_t at = 0; at < depth; at += 2 * LANES) {
                    const float *from = each.left + own * work->left_stride + at;
                    vec low = load_some(from, depth - at);
                    vec high = load_some(from + LANES, depth - at - LANES);
                    store(&paired[own][at / 2], pair_along(low, high));
                }
            each.left = paired[0], each.row_stride = sizeof paired[0] / sizeof(float);
        }
        sweep_panels(part, &each, row, taken);
    }
}

/* In place, each value of a transposed factor's row would lie in a cache line of its own. */
INLINE void gather_strips(const block *part, int bf16, count_t row, count_t rows, float *sums_to,
                          vec strips[STRIPS][BLOCK_DEPTH + 1]) {
    const float *left = part->work->left + row, *scales = part->work->depth_scales;
    count_t stride = part->work->left_stride, depth = part->work->right->depth;
    span cells = part->cells;
    vec sums[STRIPS] = {{0}};
    for (count_t cell = cells.begin; cell < cells.end; cell++)
        UNROLLED for (int strip = 0; strip < STRIPS; strip++) {
            vec values[2] = {{0}};
            UNROLLED for (int half = 0; half <= bf16; half++) {
                count_t at = (cell << bf16) + half;
                if (at == depth) break;
                const float *from = left + at * stride + strip * STRIP_ROWS;
                __builtin_prefetch(from + FETCH_AHEAD * stride + LANES - 1);
                values[half] = load_some(from, rows - strip * STRIP_ROWS);
                if (scales) values[half] *= scales[at];
                sums[strip] += values[half];
            }
            strips[strip][cell - cells.begin] = bf16 ? pair_across(values[0], values[1]) : values[0];
        }
    for (count_t at = 0; sums_to && at < rows; at += STRIP_ROWS)
        add_some(sums_to + at, sums[at / STRIP_ROWS], least(STRIP_ROWS, rows - at));
}

static void sweep_transposed_rows(const block *part, span rows) {
    const product *work = part->work;
    vec strips[STRIPS][BLOCK_DEPTH + 1]; /* one more, to spread them over the cache's sets */
    for (count_t row = rows.begin; row < rows.end; row += STRIPS * STRIP_ROWS) {
        count_t taken = least(STRIPS * STRIP_ROWS, rows.end - row);
        float *sums = work->left_sums && !part->panels.begin ? work->left_sums + row : NULL;
        if (WITH_BF16 && work->right->bf16)
            gather_strips(part, 1, row, taken, sums, strips);
        else
            gather_strips(part, 0, row, taken, sums, strips);
        for (count_t at = 0; at < taken; at += TILE_ROWS) {
            tile each = {.row_stride = 1, .depth_stride = LANES};
            each.left = (float *)strips[at / STRIP_ROWS] + at % STRIP_ROWS;
            sweep_panels(part, &each, row + at, least(TILE_ROWS, taken - at));
        }
    }
}

void multiply_part(const product *work, span rows, span panels, float *out) {
    const packed_matrix *right = work->right;
    count_t count = panels.end - panels.begin, cells = cells_of(right->depth, right->bf16);
    count_t wide = column_blocks(work, count), deep = depth_blocks(work);
    for (count_t across = 0; across < wide; across++)
        for (count_t down = 0; down < deep; down++) {
            span own = part_of(count, 1, across, wide);
            block part = {work, {panels.begin + own.begin, panels.begin + own.end}};
            part.cells = part_of(work->left ? cells : 0, LANES, down, deep);
            part.is_last = down == deep - 1;
            part.first_row = rows.begin;
            part.out = out + panel_start(right, part.panels.begin) - panel_start(right, panels.begin);
            (work->left_transposed ? sweep_transposed_rows : sweep_rows)(&part, rows);
        }
}

typedef struct {
    const product *work;
    count_t row_parts, column_parts;
} grid;

static void multiply_task(const void *job, count_t task) {
    const grid *cut = job;
    const product *work = cut->work;
    count_t grain = work->left_transposed ? STRIPS * STRIP_ROWS : TILE_ROWS;
    span rows = part_of(work->rows, grain, task % cut->row_parts, cut->row_parts);
    span panels = part_of(panel_count(work->right), 1, task / cut->row_parts, cut->column_parts);
    count_t column = panel_start(work->right, panels.begin);
    multiply_part(work, rows, panels, work->out + rows.begin * work->out_stride + column);
}

void multiply(count_t threads, const product *work) {
    const packed_matrix *right = work->right;
    count_t panels = panel_count(right);
    /* One row takes about as long as a few, since reading the right factor is the cost. */
    if (most(work->rows, 4) * right->depth * right->columns < WORTH_THREADS) threads = 1;
    grid cut = {work, parts_of(work->rows, TASK_ROWS), column_blocks(work, panels)};
    if (work->rows >= FEW_ROWS * threads)
        cut.row_parts = round_up(cut.row_parts, threads);
    else
        cut.column_parts = least(panels, round_up(cut.column_parts, threads));
    run_tasks(threads, cut.row_parts * cut.column_parts, multiply_task, &cut);
}
