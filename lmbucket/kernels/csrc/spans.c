/* Cuts a range of like items into tasks for the threads. */
#include "team.h"

#define SPAN_VALUES 8192 /* less than this is not worth handing over */
#define SPANS_PER_THREAD 4

typedef struct {
    count_t items, parts;
    span_function *function;
    const void *job;
} spans;

static void run_span(const void *job, count_t task) {
    const spans *cut = job;
    cut->function(cut->job, part_of(cut->items, 1, task, cut->parts));
}

void run_spans(count_t threads, count_t items, count_t values_per_item, span_function *function,
               const void *job) {
    count_t parts = min(items * values_per_item / SPAN_VALUES, threads * SPANS_PER_THREAD);
    parts = min(items, parts > threads ? parts / threads * threads : max(parts, 1));
    run_tasks(threads, parts, run_span, &(spans){items, parts, function, job});
}
