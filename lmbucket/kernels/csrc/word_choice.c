/* Which whole words of a batch to mask. Each row takes its words in the order of random keys, and
   passes over those that would exceed its count. The words of a span share a key. */
#include "simd.h"

/* The first three are what `places` brings. */
enum { SPECIAL, BEGINS_WORD, CONTINUES_WORD, BEGINS_SPAN, CHOSEN };
#define NONE (-1)

typedef struct {
    double key;
    double span_key; /* of the span with this number */
    int32_t first, after_gap;
    int32_t next;   /* in its bucket */
    int32_t bucket; /* the first word of the bucket with this number */
} word;

/* Lists a row's words, and returns their number. Branches on the text would be mispredicted, so
   an entry is written every time, and kept by counting it. */
static count_t find_words(const word_choice *job, const uint8_t *row) {
    count_t count = 0, width = job->width;
    word *words = job->scratch;
    for (count_t at = 0, after_gap = 1; at < width; after_gap = row[at++] == SPECIAL) {
        words[count].first = at, words[count].after_gap = after_gap;
        count += (row[at] != SPECIAL) & ((row[at] != CONTINUES_WORD) | after_gap);
    }
    return count;
}

static void cut_spans(const word_choice *job, uint8_t *row) {
    word *words = job->scratch, *end = words + find_words(job, row);
    for (word *current = words; current < end; current++) {
        int is_cut = current->after_gap | (job->draw(job->state) * job->mean_span < 1);
        row[current->first] = BEGINS_WORD + is_cut * (BEGINS_SPAN - BEGINS_WORD);
    }
}

static void draw_keys(const word_choice *job, const uint8_t *row, count_t count) {
    word *words = job->scratch;
    count_t spans = 0;
    for (count_t at = 0; at < job->width; at++) spans += row[at] == BEGINS_SPAN;
    for (count_t span = 0; span < spans; span++) words[span].span_key = job->draw(job->state);
    for (count_t number = 0, span = -1; number < count; number++) {
        span += row[words[number].first] == BEGINS_SPAN;
        words[number].key = words[span].span_key, words[number].bucket = NONE;
    }
}

/* The keys are uniform, so with as many buckets as words, each holds one or two. */
static void fill_buckets(word *words, count_t count) {
    for (count_t number = count - 1; number >= 0; number--) {
        int32_t *first = &words[min(count - 1, words[number].key * count)].bucket;
        words[number].next = *first, *first = number;
    }
}

/* Takes the word with the lowest key out of a bucket; of a span's words, the earliest. */
static const word *pop_lowest(word *words, int32_t *link) {
    for (int32_t *other = link; *other != NONE; other = &words[*other].next)
        if (words[*other].key < words[*link].key) link = other;
    const word *lowest = &words[*link];
    *link = lowest->next;
    return lowest;
}

/* Chooses the word that begins at `first`, or its first `room` tokens if `cuts`.
   Returns how many tokens that is. */
static count_t take_word(const word_choice *job, uint8_t *row, count_t first, count_t room,
                         int cuts) {
    count_t size = 1;
    while (first + size < job->width && row[first + size] == CONTINUES_WORD) size++;
    if (size > room) size = cuts ? room : 0;
    memset(row + first, CHOSEN, size);
    return size;
}

static void choose_in_row(const word_choice *job, uint8_t *row, count_t wanted) {
    word *words = job->scratch;
    const word *lowest = NULL;
    count_t count = find_words(job, row), remaining = wanted, width = job->width;
    draw_keys(job, row, count);
    fill_buckets(words, count);
    for (count_t bucket = 0; bucket < count && remaining; bucket++)
        while (words[bucket].bucket != NONE && remaining) {
            const word *next = pop_lowest(words, &words[bucket].bucket);
            if (!lowest) lowest = next;
            remaining -= take_word(job, row, next->first, remaining, 0);
        }
    if (lowest && remaining == wanted) take_word(job, row, lowest->first, job->cap, 1);
    for (count_t at = 0; at < width; at++) row[at] = row[at] == CHOSEN;
}

count_t word_choice_scratch_bytes(count_t width) { return width * sizeof(word); }

void choose_words(const word_choice *job) {
    for (count_t row = 0; row < job->rows; row++) cut_spans(job, job->places + row * job->width);
    job->draw(job->state); /* unused, but a seed's masks depend on it */
    for (count_t row = 0; row < job->rows; row++)
        choose_in_row(job, job->places + row * job->width, job->wanted[row]);
}
