"""A TransformerBlock's embeddings and layers on the kernels."""

from collections.abc import Mapping

import numpy as np

from lmbucket.backend import mx
from lmbucket.kernels.native import Precision, Workspace
from lmbucket.kernels.product import PackedMatrix
from lmbucket.kernels.rows import add_rows, take_rows
from lmbucket.models.output_head import PackedHead
from lmbucket.models.packed_part import PackedPart
from lmbucket.models.transformer.block import TransformerBlock
from lmbucket.models.transformer.kv_cache import KVView
from lmbucket.models.transformer.packed import PackedTransformer
from lmbucket.models.transformer.spec import Part

WORDS = Part("word_embedding")
POSITIONS = Part("position_embedding")
SEGMENTS = Part("segment_embedding")


class PackedTransformerBody(PackedPart):
    """Training packs the layers' matrices at each use. Inference keeps only their packed copy.

    It brings its output `head`, which holds the table of words if the two are tied.
    """

    def __init__(
        self, block: TransformerBlock, ctx: mx.Context, precision: Precision, *, trains: bool
    ) -> None:
        super().__init__(block, ctx, trains=trains)
        self.head = PackedHead(block, ctx, precision, trains=trains, drops_unpacked=not trains)
        self._scratch = PackedMatrix(precision) if trains else None
        self._spec = block.spec
        self._layers = PackedTransformer(self._spec, precision, self._scratch)
        self._workspace = Workspace()
        self._width = self._spec.width

    def _load(self) -> None:
        self._parts = self._block.parts()
        # First, while there is room for the largest matrix twice.
        self._word_embedding = self.head.word_embedding(self._parts[WORDS][0])
        self._tables = {
            part: self._dense_value(self._parts[part][0])
            for part in (POSITIONS, SEGMENTS)
            if part in self._parts
        }
        self._layers.set_weights(
            lambda part: self._values(self._parts[part]), drop_unpacked=not self._trains
        )

    def _forward(
        self,
        ids: Mapping[Part, np.ndarray],
        lengths: np.ndarray,
        output_tokens: np.ndarray | None = None,
        seed: int | None = None,
        cache: KVView | None = None,
    ) -> np.ndarray:
        """`PackedTransformer.forward`, from each token's int32 id in each embedding table."""
        self.refresh()
        self._ids = ids
        shape = len(ids[WORDS]), self._width
        embedded = self._word_embedding(ids[WORDS], self._workspace("embedded", *shape))
        for part, table in self._tables.items():
            embedded += take_rows(table, ids[part], self._workspace("embedding term", *shape))
        return self._layers.forward(embedded, lengths, output_tokens, seed, cache)

    def _backward(self, d_features: np.ndarray) -> None:
        """Adds the gradients of the last `_forward`, which had a seed, to the parameters'."""
        d_embedded = self._layers.backward(
            d_features, lambda part: self._gradients(self._parts[part])
        )
        for part in (WORDS, *self._tables):
            add_rows(self._gradient(self._parts[part][0]), self._ids[part], d_embedded)
