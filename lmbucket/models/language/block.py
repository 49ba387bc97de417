"""What every left-to-right language model offers, whatever its body."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.architecture import Architecture
from lmbucket.models.language.runner import Runner, StockRunner
from lmbucket.models.language.scorer import LanguageScorer
from lmbucket.models.scorer import Scorer
from lmbucket.models.symbols import is_symbol, zero_states
from lmbucket.models.weights import named_parameters
from lmbucket.randomness import keyed_generator
from lmbucket.tokenization.tokenizer import Tokenizer


class LanguageBlock(Architecture):
    """A body that turns ids into features, and `decoder`, a Dense layer over the vocabulary.

    The two are apart so that training and scoring can run the decoder on real tokens alone.
    States are a flat list of (batch, width) arrays, which start as zeros.
    """

    command = "train"
    decoder: mx.gluon.nn.Dense
    length_setting: ClassVar[str | None] = None  # in its Config, if it reads so many ids at most

    @property
    def state_widths(self) -> list[int]:
        raise NotImplementedError

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        """(time, batch) ids to (time, batch, width) features, and the states after the end."""
        raise NotImplementedError

    def training_features(
        self, ids: NDArray, states: Sequence[NDArray], real: NDArray
    ) -> tuple[NDArray, list[NDArray], NDArray | None]:
        """`features`, and a penalty summed over the (time, batch) places where `real` is 1."""
        return *self.features(ids, states), None

    def runner(
        self, ctx: mx.Context, use_kernels: bool = True, precision: Precision = "float32"
    ) -> Runner:
        """A runner owns its buffers: keep it for many batches, and to one thread at a time."""
        return StockRunner(self, ctx, use_kernels)

    def scorer(self, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision) -> Scorer:
        return LanguageScorer(self.runner(ctx, True, precision), tokenizer, precision)

    def rate_factor(self, is_trained: bool) -> float:
        """Its default learning rate, over that of a recurrent model."""
        return 1.0

    def touched_rows(self, read: list[np.ndarray], drawn: list[np.ndarray]) -> dict[str, list]:
        """By parameter, the only rows with a gradient, given the ids read and those sampled."""
        return {}

    def fresh_weights(self, seed: int) -> dict[str, np.ndarray]:
        weights = {}
        for number, (name, parameter) in enumerate(named_parameters(self).items()):
            if 0 in parameter.shape:
                raise LmbucketError(
                    f"{name} has no size yet; give its layer in_units or input_size"
                )
            if len(parameter.shape) == 1:
                weights[name] = np.full(
                    parameter.shape, name.endswith(("gamma", "_var")), np.float32
                )
                continue
            over_words = name in ("embedding.weight", "decoder.weight")
            reach = (
                0.1 if over_words else getattr(self.config, "hidden", parameter.shape[-1]) ** -0.5
            )
            generator = keyed_generator(seed, "weights", index=number)
            weights[name] = (generator.random(parameter.shape, np.float32) * 2 - 1) * reach
        return weights

    def begin_state(self, batch_size: int, ctx: mx.Context | None = None) -> list[NDArray]:
        return [mx.nd.zeros((batch_size, width), ctx) for width in self.state_widths]

    def forward(
        self, ids: NDArray, states: Sequence[NDArray] | None = None
    ) -> tuple[NDArray, list[NDArray]]:
        """(time, batch, vocabulary) logits, and the states after the end. It takes symbols too,
        if `features` does."""
        if not states and is_symbol(ids):
            states = zero_states(ids, self.state_widths)
        elif not states:
            states = self.begin_state(ids.shape[1], ids.context)
        features, states = self.features(ids, states)
        return self.decoder(features), states
