"""What a trained BERT can answer: masked words, relevance and pseudo-log-likelihood."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.framing import Ids, fit_query, frame_rows, room_for_pair
from lmbucket.batching.labelled_pairs import encode_passage
from lmbucket.batching.special_tokens import SpecialTokens
from lmbucket.errors import LmbucketError, require_integer, unknown_choice
from lmbucket.kernels.output_layer import score_output
from lmbucket.models.bert.network import BertNetwork
from lmbucket.models.folder import Model

_BATCH_TOKENS = 2048
_MASK = re.compile(r"\s*(?:\[MASK\]|<mask>)")


def _network(model: Model, head: str) -> BertNetwork:
    if not isinstance(model.block, BertNetwork):
        raise LmbucketError("this needs a BERT model, such as one that `lmbucket pretrain` made")
    if head not in model.block.config.trained_heads:
        raise LmbucketError(
            f"this model's {head} head was never trained, so its answers would be noise. Train "
            f'it with `lmbucket pretrain --init MODEL` and a task of kind "{head}"'
        )
    return model.block


def _encode(
    network: BertNetwork,
    rows: Sequence[tuple[Ids, Ids | None]],
    special: SpecialTokens,
    ctx: mx.Context,
) -> mx.nd.NDArray:
    width = max(len(a) + 2 + (0 if b is None else len(b) + 1) for a, b in rows)
    arrays = frame_rows(rows, width, special)
    return network.encode(arrays["inputs"], arrays["segments"], arrays["lengths"], ctx)


def fill_mask(model: Model, text: str, top_k: int, ctx: mx.Context) -> list[list[dict[str, Any]]]:
    """For each [MASK] (or <mask>) in a text, the likeliest tokens as {"token", "probability"}."""
    require_integer("top_k", top_k)
    network, special = _network(model, "masked_words"), SpecialTokens.of(model.tokenizer)
    first, *rest = _MASK.split(text)
    if not rest:
        raise LmbucketError("the text has no [MASK]; write one in place of each word to predict")
    tokens = model.tokenizer.vocabulary.tokens
    ids, places = list(model.tokenizer.encode(first)), []
    for piece in rest:
        places.append(len(ids) + 1)
        # Behind the mask, a piece keeps its leading space, which byte-level tokens include.
        joined = model.tokenizer.encode(tokens[special.mask] + piece)
        kept_whole = joined[:1] == [special.mask]
        ids += joined if kept_whole else [special.mask, *model.tokenizer.encode(piece)]
    sequence = _encode(network, [(ids, None)], special, ctx)
    features = network.word_features(sequence, np.zeros(len(places), int), np.array(places))
    # Some checkpoints round their vocabulary up with rows that stand for no token.
    probabilities = network.decoder(features).softmax().asnumpy()[:, : len(tokens)]
    return [
        [
            {"token": tokens[best], "probability": float(row[best])}
            for best in np.argsort(-row, kind="stable")[:top_k]
        ]
        for row in probabilities
    ]


def relevance(
    model: Model, pairs: Sequence[tuple[str, str]], ctx: mx.Context, head: str = "relevance"
) -> list[float]:
    """For each (query, passage), the head's probability that the passage is relevant."""
    if head not in ("relevance", "ranking"):
        raise unknown_choice("head", head, ("relevance", "ranking"))
    network = _network(model, head)
    special = SpecialTokens.of(model.tokenizer, ("cls", "sep"))
    room = room_for_pair(network.config.max_length)
    rows = []
    for number, pair in enumerate(pairs):
        if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(t, str) for t in pair):
            raise LmbucketError(f"pair {number} must be two texts, a query and a passage")
        passage = encode_passage(pair[1], model.tokenizer, special.sep, head == "ranking")
        rows.append(fit_query(model.tokenizer.encode(pair[0]), passage, room, special.sep))
    scores = np.zeros(len(rows))
    widths = [len(query) + len(passage) + 3 for query, passage in rows]
    order = iter(np.argsort(widths, kind="stable")[::-1])
    for widest in order:
        chosen = [widest, *islice(order, _BATCH_TOKENS // widths[widest])]
        sequence = _encode(network, [rows[row] for row in chosen], special, ctx)
        scores[chosen] = network.pair_logits(sequence, head).astype("float64").sigmoid().asnumpy()
    return scores.tolist()


def pseudo_log_likelihoods(
    model: Model, id_lists: Sequence[Ids], ctx: mx.Context
) -> list[np.ndarray]:
    """Each token's log-probability when it alone is masked.

    In a sentence that is longer than the model's positions, a token sees the window around it.
    """
    network, special = _network(model, "masked_words"), SpecialTokens.of(model.tokenizer)
    room = network.config.max_length - 2
    results = [np.zeros(len(ids), np.float32) for ids in id_lists]

    def copies() -> Iterator[tuple[int, int, int, np.ndarray]]:
        for sentence in sorted(range(len(id_lists)), key=lambda n: -len(id_lists[n])):
            ids = np.asarray(id_lists[sentence])
            for place in range(len(ids)):
                start = max(0, min(place - room // 2, len(ids) - room))
                window = ids[start : start + room].copy()
                window[place - start] = special.mask
                yield sentence, place, place - start + 1, window

    remaining = copies()
    for widest in remaining:
        batch = [widest, *islice(remaining, _BATCH_TOKENS // (len(widest[3]) + 2))]
        sentences, places, columns, windows = zip(*batch, strict=True)
        sequence = _encode(network, [(window, None) for window in windows], special, ctx)
        features = network.word_features(sequence, np.arange(len(batch)), np.array(columns))
        labels = np.array([id_lists[n][p] for n, p in zip(sentences, places, strict=True)])
        losses, _ = score_output(features, network.decoder.weight, network.decoder.bias, labels)
        for sentence, place, loss in zip(sentences, places, losses, strict=True):
            results[sentence][place] = -loss
    return results
