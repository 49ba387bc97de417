/* Runs kernels that were recorded earlier, one after another, with no Python between them. */
#include "simd.h"

void replay(count_t threads, count_t count, const kernel_call *calls) {
    for (count_t number = 0; number < count; number++)
        calls[number].kernel(threads, calls[number].job);
}
