"""BERT batches as NDArrays."""

from dataclasses import replace
from typing import Any

from lmbucket.batching.pairs.pair_stream import PairStream
from lmbucket.batching.stream import Batch
from lmbucket.iterators.stream_iter import StreamIter

_DATA = ("inputs", "segments", "lengths", "masked_positions")
_LABELS = ("pair_labels", "masked_labels", "masked_weights")


class PairIter(StreamIter):
    """A `DocumentPairStream` or `LabelledPairStream` as a DataIter, with `StreamIter`'s options.

    The data is inputs, segments, lengths and masked positions, in the order of the arguments of
    GluonNLP's BERTModel. The labels are the pair's, the masked words' and their weights. Arrays
    that the stream does not make are left out.
    """

    def __init__(self, stream: PairStream, **options: Any) -> None:
        made = stream.batch_at(0).arrays
        data = [name for name in _DATA if name in made]
        labels = [name for name in _LABELS if name in made]
        super().__init__(stream, data, labels, default_bucket_key=stream.max_length, **options)

    def _widest_batch(self) -> Batch:
        # The predictions do not stretch with the bucket, even where the two widths agree.
        widest = super()._widest_batch()
        first = self.stream.batch_at(0).arrays
        fixed = {name: array for name, array in first.items() if name.startswith("masked_")}
        return replace(widest, arrays={**widest.arrays, **fixed})
