"""What every left-to-right language model offers, whatever its recurrent body."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from lmbucket.backend import mx
from lmbucket.models.weights import named_parameters, set_weights
from lmbucket.randomness import keyed_generator

NDArray: TypeAlias = mx.nd.NDArray


class LanguageBlock(mx.gluon.Block):
    """A body that turns ids into features, and `decoder`, a Dense layer over the vocabulary.

    The two are apart so that training and scoring can run the decoder on real tokens alone.
    States are a flat list of (batch, width) arrays, which start as zeros.
    """

    kind: ClassVar[str]
    Config: ClassVar[type]
    config: Any
    decoder: mx.gluon.nn.Dense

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

    def initialize_weights(self, seed: int, contexts: Sequence[mx.Context]) -> None:
        """Draw fresh weights: the same on every context and worker, from no global generator."""
        weights = {}
        for number, (name, parameter) in enumerate(named_parameters(self).items()):
            if name.endswith("bias"):
                weights[name] = np.zeros(parameter.shape, np.float32)
                continue
            over_words = name in ("embedding.weight", "decoder.weight")
            reach = 0.1 if over_words else self.config.hidden**-0.5
            generator = keyed_generator(seed, "weights", index=number)
            weights[name] = (generator.random(parameter.shape, np.float32) * 2 - 1) * reach
        set_weights(self, weights, "the fresh weights", contexts)

    def begin_state(self, batch_size: int, ctx: mx.Context | None = None) -> list[NDArray]:
        return [mx.nd.zeros((batch_size, width), ctx) for width in self.state_widths]

    def forward(
        self, ids: NDArray, states: Sequence[NDArray] | None = None
    ) -> tuple[NDArray, list[NDArray]]:
        """(time, batch, vocabulary) logits, and the states after the end."""
        features, states = self.features(ids, states or self.begin_state(ids.shape[1], ids.context))
        return self.decoder(features), states
