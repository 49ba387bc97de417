/* Matrix products, single-threaded, for each of our own threads to call.

   They go to BLAS, except on CPUs whose best is AVX2. A step's products are a few hundred deep,
   and there OpenBLAS's packing of both factors costs more than panels of one do; see
   benchmarks/products.py. */
#include "panel.h"
#include "team.h"

typedef void sgemm_t(int, int, int, int, int, int, float, const float *, int, const float *, int,
                     float, float *, int);
static sgemm_t *sgemm;

void use_sgemm(sgemm_t *cblas_sgemm) { sgemm = cblas_sgemm; }

int cpu_has_avx2(void) {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return 0;
#endif
}

#ifdef __AVX2__
#define BLOCK 256 /* a square of b this size stays in the second-level cache */

static void block_product(int a_form, count_t m, count_t n, count_t depth, const float *a,
                          count_t a_stride, const float *panels, int add, float *c,
                          count_t c_stride) {
    float turned[BLOCK * LANES] __attribute__((aligned(64)));
    for (count_t row = 0, rows; row < m; row += rows) {
        rows = m - row > 4 * TILE_ROWS ? TILE_ROWS : tile_rows(m - row);
        float *out = c + row * c_stride;
        if (a_form == PLAIN) {
            for (count_t at = 0; at < n; at += 2 * LANES)
                any_tile(rows, depth, (strided){a + row * a_stride, a_stride, 1},
                         panels + at * depth, add, out + at, c_stride, n - at);
            continue;
        }
        /* In place, these values would each lie in a cache line of their own. */
        pack_panel(depth, least(LANES, m - row), a + row, a_stride, turned);
        for (count_t at = 0; at < n; at += 2 * LANES)
            any_tile(rows, depth, (strided){turned, 1, LANES}, panels + at * depth, add, out + at,
                     c_stride, n - at);
    }
}

static void packed_product(int a_form, int b_form, count_t m, count_t n, count_t k, const float *a,
                           count_t a_stride, const float *b, count_t b_stride, int add, float *c,
                           count_t c_stride) {
    float panels[BLOCK * BLOCK] __attribute__((aligned(64)));
    count_t wide = parts_of(parts_of(n, parts_of(n, BLOCK)), 2 * LANES) * 2 * LANES;
    count_t deep = parts_of(k, parts_of(k, BLOCK));
    for (count_t column = 0; column < n; column += wide)
        for (count_t from = 0; from < k; from += deep) {
            count_t columns = least(wide, n - column), depth = least(deep, k - from);
            for (count_t at = 0; at < columns; at += 2 * LANES) {
                count_t count = least(2 * LANES, columns - at), first = column + at;
                float *panel = panels + at * depth;
                if (b_form == PLAIN)
                    pack_panel(depth, count, b + from * b_stride + first, b_stride, panel);
                else
                    for (count_t lane = 0; lane < count; lane += LANES)
                        pack_transposed(depth, count - lane, b + (first + lane) * b_stride + from,
                                        b_stride, panel + lane, parts_of(count, LANES) * LANES);
            }
            block_product(a_form, m, columns, depth, a + from * (a_form == PLAIN ? 1 : a_stride),
                          a_stride, panels, add || from, c + column, c_stride);
        }
}
#endif

void product(int a_form, int b_form, count_t m, count_t n, count_t k, const float *a,
             count_t a_stride, const float *b, count_t b_stride, float keep, float *c,
             count_t c_stride) {
    const int row_major = 101;
    if (m <= 0 || n <= 0 || k <= 0) return;
#ifdef __AVX2__
    if (!__builtin_cpu_supports("avx512f")) {
        packed_product(a_form, b_form, m, n, k, a, a_stride, b, b_stride, keep != 0, c, c_stride);
        return;
    }
#endif
    sgemm(row_major, a_form, b_form, m, n, k, 1.0f, a, a_stride, b, b_stride, keep, c, c_stride);
}

void team_product(int a_form, int b_form, count_t m, count_t n, count_t k, const float *a,
                  const float *b, float keep, float *c) {
    count_t a_stride = a_form == PLAIN ? k : m, b_stride = b_form == PLAIN ? n : k;
    /* Every thread repacks the matrix that is not split, so split the longer side. */
    if (m >= n) {
        span rows = own_span(m, 4);
        a += rows.begin * (a_form == PLAIN ? k : 1);
        product(a_form, b_form, rows.end - rows.begin, n, k, a, a_stride, b, b_stride, keep,
                c + rows.begin * n, n);
    } else {
        span columns = own_span(n, 8);
        b += columns.begin * (b_form == PLAIN ? 1 : k);
        product(a_form, b_form, m, columns.end - columns.begin, k, a, a_stride, b, b_stride, keep,
                c + columns.begin, n);
    }
}

void matrix_product(count_t threads, count_t a_transposed, count_t b_transposed, count_t m,
                    count_t n, count_t k, const float *a, const float *b, float keep, float *c) {
#pragma omp parallel num_threads(threads)
    {
        WITHOUT_DENORMALS;
        team_product(PLAIN + !!a_transposed, PLAIN + !!b_transposed, m, n, k, a, b, keep, c);
    }
}
