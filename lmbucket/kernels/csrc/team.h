/* The kernels' threads.

   A kernel cuts its work into tasks that write to places of their own, and never lets the cut
   change the order of a sum. So a result depends neither on who ran a task nor on how many
   threads there are, and a thread that the system has put aside is not waited for. */
#pragma once

#include "simd.h"

typedef struct {
    count_t begin, end;
} span;

/* Part number `part` of 0..total, cut into `parts` at multiples of `grain`. */
INLINE span part_of(count_t total, count_t grain, count_t part, count_t parts) {
    count_t grains = ceil_div(total, grain);
    return (span){min(total, grains * part / parts * grain),
                  min(total, grains * (part + 1) / parts * grain)};
}

typedef void task_function(const void *job, count_t task);
typedef void span_function(const void *job, span items);

/* Call function(job, task) for tasks 0..tasks, on up to `threads` threads, and wait for them.
   A thread starts on the same share each time, and so finds its data in its cache. */
void run_tasks(count_t threads, count_t tasks, task_function *function, const void *job);

/* The same over spans of 0..items, where an item is a pass over about `values_per_item` numbers. */
void run_spans(count_t threads, count_t items, count_t values_per_item, span_function *function,
               const void *job);
