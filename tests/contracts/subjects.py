"""Every iterator, loader, sampler and stream, and one way to drive them all.

To put a new one under the contracts, add it to `subjects`.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from lmbucket.adapters.gpflow import index_managers
from lmbucket.adapters.gpflow.minibatch import MinibatchData
from lmbucket.adapters.modelscope import index_samplers
from lmbucket.adapters.modelscope.data_loader import DataLoader
from lmbucket.adapters.modelscope.lazy_dataset import LazyDataset, MaskedLMReader
from lmbucket.adapters.modelscope.sequential_loader import SequentialDataLoaderWrapper
from lmbucket.adapters.pytext import samplers
from lmbucket.backend import mx
from lmbucket.batching.language.held_out import held_out_stream
from lmbucket.batching.language.sentences import BucketOptions, SentenceStream
from lmbucket.batching.language.windows import WindowStream
from lmbucket.batching.mixing.mix import MixOptions, mix_streams
from lmbucket.batching.pairs.documents import DocumentPairStream
from lmbucket.batching.pairs.example_streams import ExampleStream
from lmbucket.batching.pairs.examples import LabelledText, TextExamples, WordExamples
from lmbucket.batching.pairs.labelled_stream import LabelledPairStream
from lmbucket.batching.pairs.masking import TokenMasker
from lmbucket.batching.stream import Batch, Stream
from lmbucket.corpus.prepare import load_corpora
from lmbucket.iterators.bucket_iter import BucketSentenceIter
from lmbucket.iterators.dummy import DummyIter
from lmbucket.iterators.language_iter import WindowIter
from lmbucket.iterators.multitask import MultiTaskIter
from lmbucket.iterators.mxnet_example import default_build_vocab
from lmbucket.iterators.pair_iter import PairIter
from lmbucket.iterators.stream_iter import StreamIter
from lmbucket.text.conll import Sentence
from lmbucket.text.lines import Line

END = "end of a pass"
SIZES = (7, 3, 1)
LENGTHS = (3, 9, 1, 3, 4, 7, 2, 3, 8, 5, 3)
EVERY = list(range(len(LENGTHS)))


def write_files(folder):
    """The same 11 examples as documents, and as records and as pairs in files of 7, 3 and 1."""
    words = [[f"w{(n * 7 + k) % 20}" for k in range(size)] for n, size in enumerate(LENGTHS)]
    lines = [" ".join(own) + "\n" * (1 + (n % 4 == 3)) for n, own in enumerate(words)]
    (folder / "text.txt").write_text("".join(lines))
    (folder / "pairs").mkdir()
    numbers = iter(EVERY)
    for size in SIZES:
        records, pairs = "", ""
        for n in islice(numbers, size):
            records += json.dumps({"id": n, "src": list(range(5, 8 + LENGTHS[n]))}) + "\n"
            pairs += f"w{n} w1\t{' '.join(words[n])}\t{n % 2}\n"
        (folder / f"{size}.jsonl").write_text(records)
        (folder / "pairs" / f"{9 - size}.tsv").write_text("query\tpassage\tlabel\n" + pairs)


@dataclass(frozen=True)
class Subject:
    make: Callable  # takes seed=, and rank= and world_size= where it is `sharded`
    seeded: bool = True  # whether another seed gives other batches
    once: Callable | None = None  # from a batch to its examples, if each comes once an epoch
    examples: tuple = (EVERY,)  # what those are, for each epoch in turn
    sharded: bool = False
    tasks: Callable | None = None  # for a multi-task sampler
    endless: bool = False


class Run:
    """One subject, driven as its users would drive it."""

    def __init__(self, subject, seed=0, **placement):
        self.subject, self.source = subject, subject.make(seed=seed, **placement)
        self.tasks = subject.tasks and subject.tasks(seed)

    def one_pass(self):
        source = self.source
        if self.tasks:
            yield from source.batchify(self.tasks)
        elif isinstance(source, index_managers.IndexManager):
            while True:
                yield source.nextIndices()
        elif isinstance(source, Stream):
            stop = source.epoch_start(source.epoch_of(source.position) + 1)
            while source.position < stop:
                source.position += 1
                yield source.batch_at(source.position - 1)
        else:
            yield from source

    def events(self):
        """Batches as plain values, for ever, and END wherever a loop stops."""
        while True:
            yield from map(plain, self.one_pass())
            if not isinstance(self.source, Stream):  # whose position is all that it knows
                yield END

    def three_epochs(self):
        """The number of events in them."""
        if self.subject.endless:
            return 30
        batches = sum(1 for _ in range(3) for _ in self.one_pass())
        return batches + 3 * (not isinstance(self.source, Stream))

    def save(self):
        return json.dumps(self.source.state_dict(), sort_keys=True, allow_nan=False)

    def load(self, saved):
        self.source.load_state_dict(json.loads(saved))
        return self


def plain(value):
    if isinstance(value, Batch):
        return plain(vars(value))
    if isinstance(value, mx.io.DataBatch):
        names = ("data", "label", "index", "pad", "bucket_key", "lengths", "continues")
        return plain({name: getattr(value, name, None) for name in names})
    if isinstance(value, Mapping):
        return {name: plain(own) for name, own in value.items()}
    if isinstance(value, list | tuple):
        return [plain(own) for own in value]
    if isinstance(value, mx.nd.NDArray):
        value = value.asnumpy()
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def rows(batch):
    return [index for index in batch["index"] if index >= 0]


def record_ids(batch):
    return [n for n, length in zip(batch["id"], batch["src_length"], strict=True) if length]


def window_labels(batch):
    columns = zip(*batch["label"][0], strict=True)
    return [n for own, length in zip(columns, batch["lengths"], strict=True) for n in own[:length]]


def subjects(folder):
    text = folder / "text.txt"
    (store,) = load_corpora([text], bert_specials=True)
    masker = partial(TokenMasker, len(store.tokenizer.vocabulary), 4, range(5), probability=0.4)
    records = [{"id": n, "src": [1] * length} for n, length in enumerate(LENGTHS)]
    ids = [[n + 1] * length for n, length in enumerate(LENGTHS)]
    table = np.arange(22.0).reshape(11, 2)

    def sentences(seed, **options):
        return SentenceStream(store, BucketOptions(batch_size=3, **options), seed=seed)

    def documents(seed, **options):
        return DocumentPairStream(store, masker(seed=seed), batch_size=3, seed=seed, **options)

    def labelled(seed, **options):
        source = folder / "pairs"
        return LabelledPairStream(source, store.tokenizer, batch_size=3, seed=seed, **options)

    def examples(seed, tags_words=False):
        rows = [(["w1"] * length, "ab"[n % 2]) for n, length in enumerate(LENGTHS)]
        if tags_words:
            tagged = [Sentence(words, [tag] * len(words), Line("", text, 1)) for words, tag in rows]
            encoded = WordExamples(tagged, store.tokenizer, 16)
        else:
            texts = [LabelledText(" ".join(words), None, label, "") for words, label in rows]
            encoded = TextExamples(texts, store.tokenizer, 16, 1)
        sizes = {"batch_size": 3, "max_length": 16}
        return ExampleStream(encoded, "head", "ab", store.tokenizer, seed=seed, **sizes)

    def mix(sampler, *weights):
        def make(seed):
            streams = {"a": sentences(seed), "b": labelled(seed)}
            return mix_streams(streams, MixOptions(sampler=sampler), *weights, seed=seed)

        return Subject(make)

    def loader(hparams=None, dataset=records, **options):
        return partial(DataLoader, dataset, 3, hparams, with_lengths=True, **options)

    def files(seed, **options):
        reader = MaskedLMReader(masker(seed=seed))
        datasets = [LazyDataset(f"{folder}/{size}.jsonl", reader) for size in SIZES]
        return SequentialDataLoaderWrapper(
            loader(dataset=own, prefetch=2)(seed=seed, **options) for own in datasets
        )

    def of_every_kind(seed):
        return {
            "stream": labelled(seed),
            "data iter": BucketSentenceIter.from_sentences(ids[:4], 2, seed=seed),
            "loader": loader(dataset=records[:8], prefetch=1)(seed=seed),
            "list": list("ABCDE"),
            "unsaved": dict.fromkeys("ab"),
            "minibatches": MinibatchData(table, 6, seed=seed),
        }

    def sampler(make, **traits):
        return Subject(make, tasks=of_every_kind, **traits)

    def several(make_sampler, **options):
        def make(seed):
            tasks = {"a": from_ids(ids, 3, seed=seed), "b": from_ids(ids[:4], 2, seed=seed)}
            return MultiTaskIter(tasks, make_sampler(), **options)

        return Subject(make)

    def unseeded(make, *arguments, **options):
        return lambda seed, **placement: make(*arguments, **options, **placement)

    weights = {"stream": 3, "data iter": 3, "loader": 4, "list": 1, "unsaved": 2, "minibatches": 2}
    from_ids = BucketSentenceIter.from_sentences
    two_inputs = partial(
        from_ids, ids, 3, labels=EVERY, inputs={"hypothesis": ids[::-1]}, with_lengths=True
    )
    partitions = (EVERY[:7], EVERY[:3], EVERY[:1])
    bucketed = partial(Subject, once=rows, sharded=True)
    loading = partial(Subject, once=record_ids, sharded=True)
    indexing = partial(Subject, once=lambda index: [index])
    return {
        "SentenceStream": Subject(sentences, once=rows),
        "SentenceStream, split": Subject(partial(sentences, max_length=4)),
        "EvaluationStream": Subject(unseeded(held_out_stream, store, "sentence", 3), False, rows),
        "WindowStream": Subject(unseeded(WindowStream, store, 3, 5), False),
        "DocumentPairStream": Subject(documents),
        "DocumentPairStream, single": Subject(partial(documents, pairing="none"), once=rows),
        "DocumentPairStream, fixed": Subject(partial(documents, shuffle=False)),
        "LabelledPairStream": Subject(labelled, once=rows, examples=partitions),
        "LabelledPairStream, fixed": Subject(partial(labelled, shuffle=False), False, rows),
        "ExampleStream": Subject(examples, once=rows),
        "ExampleStream, tags": Subject(partial(examples, tags_words=True), once=rows),
        "mix, eval": mix("eval"),
        "mix, round robin": mix("round_robin"),
        "mix, randomized": mix("randomized"),
        "mix, alternating": mix("alternating", {"a": 1, "b": 2}, {"a": 1}),
        "StreamIter": bucketed(
            lambda seed, **options: StreamIter(sentences(seed), ["inputs"], **options)
        ),
        "BucketSentenceIter": bucketed(
            partial(BucketSentenceIter, text, default_build_vocab(text), [4, 10], 3, [])
        ),
        "BucketSentenceIter, ids": bucketed(
            partial(BucketSentenceIter.from_sentences, ids, 3, prefetch=2)
        ),
        "BucketSentenceIter, corpus": bucketed(
            partial(BucketSentenceIter.from_corpus, store, batch_tokens=24)
        ),
        "BucketSentenceIter, full": Subject(partial(from_ids, ids, 3, last_batch="discard")),
        "BucketSentenceIter, tags": bucketed(partial(from_ids, ids, 3, labels=ids)),
        "BucketSentenceIter, classes": bucketed(partial(from_ids, ids, 3, labels=EVERY)),
        "BucketSentenceIter, pairs": bucketed(partial(from_ids, ids, 3, targets=ids[::-1])),
        "LabelledStream": Subject(lambda seed: from_ids(ids, 3, labels=ids, seed=seed).stream),
        "PairedStream": Subject(lambda seed: from_ids(ids, 3, targets=ids, seed=seed).stream),
        "BucketSentenceIter, label rows": bucketed(
            partial(from_ids, ids, 3, labels=table, label_width=2)
        ),
        "BucketSentenceIter, no labels": bucketed(partial(from_ids, ids, 3, labels=False)),
        "BucketSentenceIter, aligned": bucketed(
            partial(from_ids, ids, 3, labels=ids, inputs={"types": ids}, aligned=["types"])
        ),
        "BucketSentenceIter, inputs": bucketed(two_inputs),
        "MultiInputStream": Subject(lambda seed: two_inputs(seed=seed).stream),
        "MultiTaskIter, eval": several(samplers.EvalBatchSampler),
        "MultiTaskIter, rounds": several(partial(samplers.RoundRobinBatchSampler, "a")),
        "MultiTaskIter, cut": several(samplers.RoundRobinBatchSampler, steps_per_epoch=3),
        "MultiTaskIter, draws": several(partial(samplers.RandomizedBatchSampler, {"a": 1, "b": 2})),
        "WindowIter": Subject(
            unseeded(WindowIter, range(23), 3, 4), False, window_labels, ([*range(1, 23)],), True
        ),
        "PairIter, documents": bucketed(
            lambda seed, **options: PairIter(documents(seed, pairing="none"), **options)
        ),
        "PairIter, partitions": bucketed(
            lambda seed, **options: PairIter(labelled(seed), **options), examples=partitions
        ),
        "DummyIter": Subject(
            lambda seed: DummyIter(BucketSentenceIter.from_sentences(ids, 3), 2), False
        ),
        "DummyIter, endless": Subject(
            lambda seed: DummyIter(WindowIter(range(23), 3, 4)), False, endless=True
        ),
        "SequentialSampler": indexing(unseeded(index_samplers.SequentialSampler, records), False),
        "RandomSampler": indexing(partial(index_samplers.RandomSampler, records)),
        "SortedSampler": indexing(
            lambda seed: index_samplers.SortedSampler(
                index_samplers.RandomSampler(records, seed=seed), 4
            )
        ),
        "DataLoader": loading(loader()),
        "DataLoader, pools": loading(loader({"sort_pool_size": 5}, prefetch=3)),
        "DataLoader, test": loading(loader(is_test=True), False),
        "DataLoader, two GPUs": Subject(loader({"gpu": 2})),
        "DataLoader, own parts": Subject(
            partial(DataLoader, EVERY, 3, None, list, EVERY[::-1]), False, list, sharded=True
        ),
        "SequentialDataLoaderWrapper": loading(files, once=lambda turn: record_ids(turn[1])),
        "ReplacementSampling": Subject(
            partial(index_managers.ReplacementSampling, 3, 11), endless=True
        ),
        "NoReplacementSampling": Subject(
            lambda seed: index_managers.NoReplacementSampling(3, 11, np.random.default_rng(seed)),
            endless=True,
        ),
        "SequenceIndices": Subject(
            partial(index_managers.SequenceIndices, 3, 11), False, endless=True
        ),
        "MinibatchData": Subject(partial(MinibatchData, (table, table[:, 0]), 3)),
        "MinibatchData, sequential": Subject(
            partial(MinibatchData, table, 1, None, "sequential"), False, rows
        ),
        "EvalBatchSampler": sampler(unseeded(samplers.EvalBatchSampler)),
        "RoundRobinBatchSampler": sampler(unseeded(samplers.RoundRobinBatchSampler)),
        "RoundRobinBatchSampler, target": sampler(
            unseeded(samplers.RoundRobinBatchSampler, "loader")
        ),
        "RandomizedBatchSampler": sampler(
            partial(samplers.RandomizedBatchSampler, weights), endless=True
        ),
        "AlternatingRandomizedBatchSampler": sampler(
            partial(samplers.AlternatingRandomizedBatchSampler, weights, {"data iter": 1}),
            endless=True,
        ),
    }
