"""Next-token prediction, for any LanguageBlock."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.stream import Batch
from lmbucket.devices import upload
from lmbucket.kernels.candidates import CandidateSampler
from lmbucket.kernels.native import Precision
from lmbucket.models.language.block import LanguageBlock
from lmbucket.models.language.runner import Runner, States
from lmbucket.models.perplexity import perplexity
from lmbucket.models.task import RunnerTask
from lmbucket.randomness import keyed_generator

LOSS = "next_token"
Carried = dict[str, list[np.ndarray]]


def _first_states(carried: Carried, batch: Batch, ctx: mx.Context) -> States | None:
    """Returns the states that the batch before left, with zeros for rows that begin anew."""
    states = carried.get(f"{batch.source}/{ctx}")
    if states is None or "continues" not in batch.arrays:
        return None
    continues = batch["continues"][:, None] > 0
    return [
        state * upload(continues, ctx)
        if isinstance(state, mx.nd.NDArray)
        else np.where(continues, state, np.float32(0))
        for state in states
    ]


def _keep_states(carried: Carried, batch: Batch, ctx: mx.Context, states: States) -> None:
    if "continues" in batch.arrays:
        carried[f"{batch.source}/{ctx}"] = list(states)


class LanguageTask(RunnerTask[Runner]):
    """Batches have "inputs", "labels" and "lengths", and "continues" where states carry over."""

    block: LanguageBlock

    def __init__(
        self,
        block: LanguageBlock,
        use_kernels: bool,
        precision: Precision,
        sampler: CandidateSampler | None,
    ) -> None:
        super().__init__(block, use_kernels, precision)
        self._sampler = sampler
        self._training_states: Carried = {}
        self._measuring_states: Carried = {}
        self._read: list[np.ndarray] = []
        self._predicted: list[np.ndarray] = []

    def tokens(self, batch: Batch) -> int:
        return int(batch["lengths"].sum())

    def counts(self, batch: Batch) -> dict[str, float]:
        return {LOSS: self.tokens(batch)}

    def accumulate(
        self, batch: Batch, ctx: mx.Context, scales: Mapping[str, float], seed: int
    ) -> dict[str, float]:
        inputs, labels, lengths = batch["inputs"], batch["labels"], batch["lengths"]
        runner = self._checked_runner(ctx)
        if not lengths.any():
            _keep_states(self._training_states, batch, ctx, runner.zero_states(len(lengths)))
            return {LOSS: 0.0}
        candidates = None
        if self._sampler is not None:
            targets = labels[np.arange(labels.shape[1]) < lengths[:, None]]
            candidates = self._sampler.draw(targets, keyed_generator(seed, "candidates"))
            self._predicted.append(candidates.ids)
        self._read.append(inputs.ravel())
        first = _first_states(self._training_states, batch, ctx)
        loss, last = runner.learn((inputs, labels, lengths), first, scales[LOSS], seed, candidates)
        _keep_states(self._training_states, batch, ctx, last)
        return {LOSS: loss}

    def measure(self, batch: Batch, ctx: mx.Context) -> dict[str, float]:
        first = _first_states(self._measuring_states, batch, ctx)
        arrays = batch["inputs"], batch["labels"], batch["lengths"]
        losses, last = self._checked_runner(ctx, "float32").losses(arrays, first)  # as `eval` would
        _keep_states(self._measuring_states, batch, ctx, last)
        return {"nll": float(losses.sum(dtype=np.float64)), "tokens": self.tokens(batch)}

    def metrics(self, source: str, sums: Mapping[str, Any]) -> dict[str, Any]:
        nll, tokens = float(sums["nll"]), round(float(sums["tokens"]))
        loss = nll / tokens
        return {"loss": loss, "perplexity": perplexity(nll, tokens), "nll": nll, "tokens": tokens}

    def take_touched_rows(self) -> dict[str, np.ndarray]:
        touched = self.block.touched_rows(self._read, self._predicted)
        self._read, self._predicted = [], []
        return {
            name: np.unique(np.concatenate(ids)).astype(np.int32)
            for name, ids in touched.items()
            if ids
        }

    def carried_state(self) -> Carried:
        return self._training_states
