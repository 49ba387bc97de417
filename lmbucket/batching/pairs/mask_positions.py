"""Which positions of a batch to predict."""

import ctypes

import numpy as np

from lmbucket.kernels.native import address, interface, library, new_struct


def choose_tokens(
    counts: np.ndarray, wanted: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    """Returns indices into the ordinary places: for each row, `wanted` of its `counts`, uniformly.

    This is Floyd's algorithm on all rows at once: its cost follows the targets, where a shuffle's
    would follow the whole batch.
    """
    starts = counts.cumsum() - counts
    remaining = np.arange(wanted.max(initial=0), 0, -1)[:, None]  # (turns, 1)
    pool_sizes = counts + 1 - remaining  # (turns, rows)
    drawn = starts + (generator.random(pool_sizes.shape) * pool_sizes).astype(np.intp)
    last = starts - 1 + pool_sizes
    taken = np.zeros(counts.sum() + 1, bool)  # rows that need fewer turns use the spare place
    idle = remaining > wanted
    drawn[idle] = last[idle] = -1
    for choice, fallback in zip(drawn, last, strict=True):
        np.copyto(choice, fallback, where=taken[choice])
        taken[choice] = True
    return taken[:-1].nonzero()[0]


def choose_words(
    ordinary: np.ndarray,
    continues: np.ndarray,
    wanted: np.ndarray,
    cap: int,
    mean_span: float,
    generator: np.random.Generator,
) -> np.ndarray:
    """Returns places in the flattened batch: whole words, in runs of `mean_span` words on average.

    Each row takes its words in random order, and passes over those that would exceed `wanted`. A
    row where none fits takes one all the same, cut to `cap`.
    """
    places = np.add(ordinary, ordinary & continues, dtype=np.uint8, order="C")
    rows, width = places.shape
    kernels, ffi = library(), interface()
    # The generator's cffi view would load a C parser.
    bit_generator = generator.bit_generator.ctypes
    next_double = ctypes.cast(bit_generator.next_double, ctypes.c_void_p).value
    job = new_struct(
        "word_choice",
        rows=rows,
        width=width,
        places=address(places),
        wanted=address(wanted),
        cap=cap,
        mean_span=mean_span,
        draw=ffi.cast("random_function", next_double),
        state=ffi.cast("void *", bit_generator.state_address),
        scratch=address(np.empty(kernels.word_choice_scratch_bytes(width), np.uint8)),
    )
    kernels.choose_words(job)
    return np.flatnonzero(places.view(bool))
