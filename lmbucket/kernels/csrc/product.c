/* Matrix products: a single-threaded BLAS, called from each of our own threads. */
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

void product(int a_form, int b_form, count_t m, count_t n, count_t k, const float *a,
             count_t a_stride, const float *b, count_t b_stride, float keep, float *c,
             count_t c_stride) {
    const int row_major = 101;
    if (m > 0 && n > 0 && k > 0)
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
