/* Stands in for the kernels' pool of threads. It runs every task on the calling thread, and adds up
   the time of the parts that the pool would have shared out, by their number of tasks. */
#include <time.h>

#include "../lmbucket/kernels/csrc/team.h"

#define MAX_TASKS 64

/* The last is for that many or more. */
__attribute__((visibility("default"))) double seconds_by_tasks[MAX_TASKS + 1];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void run_tasks(count_t threads, count_t tasks, task_function *function, const void *job) {
    unsigned float_mode = _mm_getcsr();
    _mm_setcsr(float_mode | 0x8040); /* denormals are flushed, as in the pool */
    double began = now();
    for (count_t task = 0; task < tasks; task++) function(job, task);
    if (threads > 1 && tasks > 1) seconds_by_tasks[min(tasks, MAX_TASKS)] += now() - began;
    _mm_setcsr(float_mode);
}
