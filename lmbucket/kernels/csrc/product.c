/* Cuts a product into tasks for the threads, blocks for the cache and tiles for the registers. */
#include <unistd.h>

#include "left_factor.h"
#include "tile.h"

#define TASK_ROWS 96
#define MIN_ROWS_PER_THREAD 48 /* with fewer, threads take columns instead */
#define MIN_PARALLEL_WORK 400000  /* multiply-adds */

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
    /* Half the depth leaves room for twice the columns, so a left factor is rounded half as
       often. */
    count_t max_cells =
        arithmetic_of(work->right->format) == FORMAT_INT16 ? BLOCK_DEPTH / 2 : BLOCK_DEPTH;
    return work->left ? ceil_div(depth_cells(work->right), max_cells) : 1;
}

static count_t column_blocks(const product *work, count_t panels) {
    if (work->rows == 1) return 1; /* nothing is read twice */
    count_t depth = ceil_div(depth_cells(work->right), depth_blocks(work));
    if (panels * TILE_COLUMNS * depth <= min(UNCUT_CELLS, 2 * block_cells)) return 1;
    /* A transposed left factor is gathered again for each block, which outweighs that. */
    count_t cells = work->left_transposed ? block_cells : min(block_cells, SAFE_CELLS);
    return ceil_div(panels, max(1, cells / (depth * TILE_COLUMNS)));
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

/* `next` already says where its rows of the left factor lie. The first of them is `row`. */
static void sweep_panels(const block *part, tile *next, count_t row) {
    const product *work = part->work;
    const packed_matrix *right = work->right;
    next->format = right->format;
    next->is_first_sweep = row == part->first_row;
    next->in.cells = part->cells.end - part->cells.begin;
    next->out = part->out + (row - part->first_row) * work->out_stride;
    next->out_stride = work->out_stride;
    next->add = work->add || part->cells.begin;
    next->activation = part->is_last ? work->activation : ACTIVATION_IDENTITY;
    if (work->softmax) {
        const softmax_rows *all = work->softmax;
        next->softmax = (softmax_rows){all->shifts + row, all->peaks + row, all->sums + row};
    }
    count_t whole_depth = right->packed_depth ? right->packed_depth : right->depth;
    count_t words = column_words(right->format, cells_of(right->format, whole_depth));
    count_t words_before = column_words(right->format, part->cells.begin);
    count_t start = panel_start(right, part->panels.begin);
    count_t panel = part->panels.begin, full = full_panels(right);
    const int on_amx = runs_on_amx(right->format, next->in.rows);
    const amx_shapes others = on_amx ? begin_amx_tiles(next->in.rows) : (amx_shapes){0};
    while (panel < part->panels.end) {
        count_t width = panel < full ? TILE_COLUMNS : panel_start(right, panel + 1) - start;
        next->in.panel = right->cells + start * words + width * words_before;
        next->in.vectors = width / LANES;
        next->columns = min(width, right->columns - start);
        next->bias = part->is_last && work->bias ? work->bias + start : NULL;
        int is_multi_panel = next->in.rows == 1 && !on_amx && are_whole(part, panel, ROW_PANELS);
        if (is_multi_panel)
            run_row_tiles(next, width * words);
        else
            run_tile(next);
        for (count_t end = panel + (is_multi_panel ? ROW_PANELS : 1); panel < end; panel++) {
            if (!is_applied_in_registers(next->activation))
                activate(next, work->slopes ? work->slopes + (next->out - work->out) : NULL);
            next->out += width;
            start += width;
        }
    }
    if (on_amx) end_amx_tiles(others);
}

/* How often an integer tile's prefetcher gets a turn, in a sweep of the block's panels. */
static count_t prefetch_turns(const block *part) {
    count_t cells = part->cells.end - part->cells.begin;
    count_t panels = part->panels.end - part->panels.begin;
    return max(1, panels * ceil_div(cells, scaled_cells(part->work->right->format)));
}

static count_t next_tile_rows(int format, count_t remaining) {
    if (is_for_amx(format)) return min(remaining, AMX_ROWS);
    /* Even tiles, since a last one of a row or two would wait on its own sums. */
    if (remaining > 4 * TILE_ROWS) return TILE_ROWS;
    return ceil_div(remaining, ceil_div(remaining, TILE_ROWS));
}

/* Points a tile at its rows, and splits their cells if AMX will read them. */
static void use_paired_rows(const block *part, paired_rows *paired, tile *next) {
    const int format = part->work->right->format;
    if (is_split(format) && runs_on_amx(format, next->in.rows))
        split_rows(paired, next->in.rows, part->cells.end - part->cells.begin);
    next->in.left = paired->cells[0];
    next->in.row_stride = sizeof paired->cells[0] / sizeof(float);
    next->in.depth_stride = 1;
}

static void sweep_rows(const block *part, span rows) {
    const product *work = part->work;
    const int format = work->right->format;
    const count_t stride = work->left_stride, cells = part->cells.end - part->cells.begin;
    paired_rows paired;
    prefetcher next_left = {0};
    tile next = {.in = {.row_stride = stride, .depth_stride = 1}, .next_left = &next_left};
    for (count_t row = rows.begin; row < rows.end; row += next.in.rows) {
        next.in.rows = next_tile_rows(format, rows.end - row);
        count_t end = row + next.in.rows;
        if (work->left && arithmetic_of(format) == FORMAT_FLOAT32) {
            next.in.left = work->left + row * stride + part->cells.begin;
        } else if (work->left) {
            pair_rows(work, (span){row, end}, part->cells, &paired);
            use_paired_rows(part, &paired, &next);
            next.left_scales = (float *)paired.scales;
            next_left = prefetcher_of(work->left + end * stride + 2 * part->cells.begin,
                                      min(tile_rows(format), rows.end - end), stride, 2 * cells,
                                      prefetch_turns(part));
        }
        sweep_panels(part, &next, row);
    }
}

static void sweep_transposed_rows(const block *part, span rows) {
    const product *work = part->work;
    const int format = work->right->format;
    strip strips[STRIPS];
    paired_rows paired;
    for (count_t row = rows.begin; row < rows.end; row += STRIPS * STRIP_ROWS) {
        count_t taken = min(STRIPS * STRIP_ROWS, rows.end - row);
        float *sums = work->left_sums && !part->panels.begin ? work->left_sums + row : NULL;
        gather_strips(work, (span){row, row + taken}, part->cells, sums, strips);
        for (count_t at = 0; at < taken; at += tile_rows(format)) {
            const strip *from = &strips[at / STRIP_ROWS];
            tile next = {.in = {.row_stride = 1, .depth_stride = LANES}};
            next.in.rows = min(tile_rows(format), taken - at);
            next.in.left = (float *)from->cells + at % STRIP_ROWS;
            next.left_scales = (float *)from->scales + at % STRIP_ROWS;
            if (runs_on_amx(format, next.in.rows)) {
                transpose_strip(from, part->cells.end - part->cells.begin, &paired);
                use_paired_rows(part, &paired, &next);
            }
            sweep_panels(part, &next, row + at);
        }
    }
}

void multiply_part(const product *work, span rows, span panels, float *out) {
    const packed_matrix *right = work->right;
    count_t count = panels.end - panels.begin, cells = depth_cells(right);
    count_t column_parts = column_blocks(work, count), depth_parts = depth_blocks(work);
    count_t grain =
        arithmetic_of(right->format) == FORMAT_INT16 ? scaled_cells(FORMAT_INT16) : LANES;
    for (count_t column_part = 0; column_part < column_parts; column_part++)
        for (count_t depth_part = 0; depth_part < depth_parts; depth_part++) {
            span block_panels = part_of(count, 1, column_part, column_parts);
            block part = {work, {panels.begin + block_panels.begin,
                                 panels.begin + block_panels.end}};
            part.cells = part_of(work->left ? cells : 0, grain, depth_part, depth_parts);
            part.is_last = depth_part == depth_parts - 1;
            part.first_row = rows.begin;
            part.out = out + panel_start(right, part.panels.begin) - panel_start(right,
                                                                                 panels.begin);
            if (work->left_transposed)
                sweep_transposed_rows(&part, rows);
            else
                sweep_rows(&part, rows);
        }
}

typedef struct {
    const product *work;
    count_t row_parts, column_parts;
} grid;

static count_t row_grain(const product *work) {
    return work->left_transposed ? STRIPS * STRIP_ROWS : tile_rows(work->right->format);
}

static void multiply_task(const void *job, count_t task) {
    const grid *cut = job;
    const product *work = cut->work;
    span rows = part_of(work->rows, row_grain(work), task % cut->row_parts, cut->row_parts);
    span panels = part_of(panel_count(work->right), 1, task / cut->row_parts, cut->column_parts);
    count_t column = panel_start(work->right, panels.begin);
    multiply_part(work, rows, panels, work->out + rows.begin * work->out_stride + column);
}

void multiply(count_t threads, const product *work) {
    const packed_matrix *right = work->right;
    count_t panels = panel_count(right);
    /* One row takes about as long as a few, since reading the right factor is the cost. */
    if (max(work->rows, 4) * right->depth * right->columns < MIN_PARALLEL_WORK) threads = 1;
    grid cut = {work, ceil_div(work->rows, TASK_ROWS), column_blocks(work, panels)};
    if (work->rows >= MIN_ROWS_PER_THREAD * threads)
        cut.row_parts = round_up(cut.row_parts, threads);
    else
        cut.column_parts = min(panels, round_up(cut.column_parts, threads));
    /* Threads that are left over even then take fewer rows each. */
    count_t max_row_parts = ceil_div(work->rows, row_grain(work));
    if (cut.column_parts && cut.row_parts * cut.column_parts < threads)
        cut.row_parts = min(max_row_parts, ceil_div(threads, cut.column_parts));
    run_tasks(threads, cut.row_parts * cut.column_parts, multiply_task, &cut);
}
