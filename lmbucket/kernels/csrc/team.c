/* A pool of helper threads that share a machine well; OpenMP's barriers do not, since they spin
   until every thread has come, even one that is waiting for a core. */
#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define MAX_THREADS 256
#define SPINS_BEFORE_YIELDING 64
#define AWAKE_NANOSECONDS 1000000 /* outlasts the Python between two kernels */

typedef struct {
    _Alignas(128) _Atomic uint64_t tasks; /* the unclaimed: next in the low half, end in the high */
    atomic_int asleep;
    sem_t wakeup;
} member;

static struct {
    member members[MAX_THREADS]; /* the first is whoever called */
    _Alignas(128) atomic_int in_use;
    count_t helpers;
    /* Read only by a thread that holds a task, which keeps the job from ending. */
    _Alignas(128) task_function *function;
    const void *job;
    _Atomic count_t size, unfinished;
} team;

/* Denormal numbers, which tiny probabilities become, slow products many times over. */
#ifdef __x86_64__
static unsigned flush_denormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
}
static void restore_denormals(unsigned before) { _mm_setcsr(before); }
static void cpu_relax(void) { _mm_pause(); }
#else
static unsigned flush_denormals(void) { return 0; }
static void restore_denormals(unsigned before) {}
static void cpu_relax(void) {}
#endif

/* Yielding costs little on an idle machine, and on a busy one it gives the core away. */
static void back_off(count_t turn) {
    if (turn < SPINS_BEFORE_YIELDING)
        cpu_relax();
    else
        sched_yield();
}

static int any_left(uint64_t tasks) { return (uint32_t)tasks < tasks >> 32; }

/* A task's number, or -1. Others take from the far end, which the owner would reach last. */
static count_t claim(member *from, int is_owner) {
    uint64_t seen = from->tasks;
    while (any_left(seen))
        if (atomic_compare_exchange_weak(&from->tasks, &seen,
                                         is_owner ? seen + 1 : seen - (1ull << 32)))
            return is_owner ? (uint32_t)seen : (seen >> 32) - 1;
    return -1;
}

static void drain_tasks(count_t rank) {
    count_t done = 0, size = team.size;
    for (count_t turn = 0; turn < size; turn++) {
        member *from = &team.members[turn ? (rank + turn) % size : rank];
        for (count_t task; (task = claim(from, !turn)) >= 0; done++)
            team.function(team.job, task);
    }
    if (done) team.unfinished -= done;
}

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

static void await_tasks(member *self) {
    int64_t sleep_time = nanoseconds() + AWAKE_NANOSECONDS;
    for (count_t turn = 0; !any_left(self->tasks); turn++) {
        back_off(turn);
        if (turn < SPINS_BEFORE_YIELDING || nanoseconds() < sleep_time) continue;
        self->asleep = 1;
        /* Whoever clears the flag decides: if the caller did, its wakeup is on the way. */
        if (!any_left(self->tasks) || !atomic_exchange(&self->asleep, 0))
            while (sem_wait(&self->wakeup)) {}
        return;
    }
}

static void *helper_main(void *self) {
    flush_denormals();
    for (;;) {
        await_tasks(self);
        drain_tasks((member *)self - team.members);
    }
    return NULL;
}

/* How many threads there are, up to `wanted`; a system that refuses one just gets fewer. */
static count_t start_helpers(count_t wanted) {
    while (team.helpers + 1 < wanted) {
        member *next = &team.members[team.helpers + 1];
        sem_init(&next->wakeup, 0, 0);
        sigset_t all, before; /* signals are for Python's own threads */
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        pthread_t thread;
        int refused = pthread_create(&thread, NULL, helper_main, next);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (refused) break;
        pthread_detach(thread);
        team.helpers++;
    }
    return min(wanted, team.helpers + 1);
}

static void forget_helpers(void) { memset(&team, 0, sizeof team); }

/* A forked child has none of its parent's threads. */
__attribute__((constructor)) static void watch_for_forks(void) {
    pthread_atfork(NULL, NULL, forget_helpers);
}

static void run_on_team(count_t size, count_t tasks, task_function *function, const void *job) {
    team.function = function;
    team.job = job;
    atomic_store_explicit(&team.size, size, memory_order_relaxed);
    atomic_store_explicit(&team.unfinished, tasks, memory_order_relaxed);
    for (count_t number = size - 1; number >= 0; number--) {
        member *worker = &team.members[number];
        span share = part_of(tasks, 1, number, size);
        worker->tasks = (uint64_t)share.end << 32 | share.begin;
        if (worker->asleep && atomic_exchange(&worker->asleep, 0)) sem_post(&worker->wakeup);
    }
    drain_tasks(0);
    for (count_t turn = 0; team.unfinished; turn++) back_off(turn);
}

void run_tasks(count_t threads, count_t tasks, task_function *function, const void *job) {
    unsigned float_mode = flush_denormals();
    /* A second caller works alone, to the same result. */
    if (threads > 1 && tasks > 1 && !atomic_exchange(&team.in_use, 1)) {
        count_t size = start_helpers(min(min(threads, tasks), MAX_THREADS));
        run_on_team(size, tasks, function, job);
        team.in_use = 0;
    } else {
        for (count_t task = 0; task < tasks; task++) function(job, task);
    }
    restore_denormals(float_mode);
}
