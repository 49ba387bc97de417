"""What every left-to-right language model offers, whatever its body."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.kernels.native import Precision
from lmbucket.models.architecture import Architecture
from lmbucket.models.language.recurrent_states import RecurrentStates
from lmbucket.models.language.runner import Runner
from lmbucket.models.language.scorer import LanguageScorer
from lmbucket.models.language.stock_body import StockBody
from lmbucket.models.output_head import StockHead
from lmbucket.models.scorer import Scorer
from lmbucket.models.symbols import is_symbol, zero_states
from lmbucket.models.weights import named_parameters
from lmbucket.randomness import keyed_generator
from lmbucket.tokenization.tokenizer import Tokenizer


class LanguageBlock(Architecture):
    """A body that turns ids into features, and `decoder`, a Dense layer over the vocabulary.

    The two are separate so that training and scoring can run the decoder on real tokens alone.
    States are a flat list of (batch, width) arrays, which start as zeros.
    """

    command = "train"
    decoder: mx.gluon.nn.Dense
    length_setting: ClassVar[str | None] = None  # the Config field that limits its length, if any

    @property
    def state_widths(self) -> list[int]:
        raise NotImplementedError

    def features(self, ids: NDArray, states: Sequence[NDArray]) -> tuple[NDArray, list[NDArray]]:
        """Returns the (time, batch, width) features of (time, batch) ids, and the last states."""
        raise NotImplementedError

    def training_features(
        self, ids: NDArray, states: Sequence[NDArray], real: NDArray
    ) -> tuple[NDArray, list[NDArray], NDArray | None]:
        """Returns what `features` does, and any penalty, summed where (time, batch) `real` is 1."""
        return *self.features(ids, states), None

    def runner(
        self,
        ctx: mx.Context,
        use_kernels: bool = True,
        precision: Precision = "float32",
        *,
        trains: bool = True,
    ) -> Runner:
        """Returns a new runner. One that never `trains` may keep its weights in less memory."""
        body = StockBody(self, ctx)
        head = StockHead(self, use_kernels=use_kernels)
        return Runner(body, head, RecurrentStates(body, head, self.state_widths), self.state_widths)

    def scorer(self, tokenizer: Tokenizer, ctx: mx.Context, precision: Precision) -> Scorer:
        runner = self.runner(ctx, precision=precision, trains=False)
        return LanguageScorer(self, runner, tokenizer, precision)

    def rate_factor(self, is_trained: bool) -> float:
        """Returns its default learning rate as a multiple of a recurrent model's."""
        return 1.0

    def touched_rows(self, read: list[np.ndarray], drawn: list[np.ndarray]) -> dict[str, list]:
        """Returns, by parameter, the only rows with a gradient, given the ids read and sampled."""
        return {}

    def fresh_weights(self, seed: int) -> dict[str, np.ndarray]:
        weights = {}
        for number, (name, parameter) in enumerate(named_parameters(self).items()):
            shape = parameter.shape
            if 0 in shape:
                raise LmbucketError(
                    f"{name} has no size yet; give its layer in_units or input_size"
                )
            if len(shape) == 1:
                is_scale = name.endswith(("gamma", "_var"))
                weights[name] = np.full(shape, 1 if is_scale else 0, np.float32)
                continue
            if name in ("embedding.weight", "decoder.weight"):
                bound = 0.1
            else:
                bound = getattr(self.config, "hidden", shape[-1]) ** -0.5
            generator = keyed_generator(seed, "weights", index=number)
            weights[name] = (generator.random(shape, np.float32) * 2 - 1) * bound
        return weights

    def start_from_unigrams(self, log_frequencies: np.ndarray) -> None:
        """Has fresh weights predict each word at about its frequency in the training text.

        Otherwise the first steps would go on learning how common each word is.
        """
        self.decoder.bias.set_data(mx.nd.array(log_frequencies))

    def begin_state(self, batch_size: int, ctx: mx.Context | None = None) -> list[NDArray]:
        return [mx.nd.zeros((batch_size, width), ctx) for width in self.state_widths]

    def forward(
        self, ids: NDArray, states: Sequence[NDArray] | None = None
    ) -> tuple[NDArray, list[NDArray]]:
        """Returns (time, batch, vocabulary) logits and the last states. It takes symbols too, if
        `features` does."""
        if not states and is_symbol(ids):
            states = zero_states(ids, self.state_widths)
        elif not states:
            states = self.begin_state(ids.shape[1], ids.context)
        features, states = self.features(ids, states)
        return self.decoder(features), states
