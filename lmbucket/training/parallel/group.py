"""The contexts and workers that share each batch. All that they exchange goes through KVStore."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from threading import Timer
from typing import Any, TypeVar

import msgspec
import numpy as np

from lmbucket.backend import mx
from lmbucket.batching.stream import Batch
from lmbucket.devices import is_host
from lmbucket.errors import LmbucketError, log

T = TypeVar("T")


@contextmanager
def _watchdog(seconds: float) -> Iterator[None]:
    """Ends the process if the block takes longer than `seconds`.

    KVStore waits for ever on a dead peer, and the waiting thread cannot be interrupted.
    """

    def give_up() -> None:
        log.error(
            f"lmbucket: waited {seconds:g} s for the other processes of this job; one has probably "
            "died. End the rest and start the job again to resume it, or raise --worker-timeout"
        )
        os._exit(2)

    timer = Timer(seconds, give_up)
    try:
        timer.start()
        yield
    finally:
        timer.cancel()


class WorkerGroup:
    """The contexts and worker processes that share each batch.

    With several workers, every one of them must make each call, in the same order. Without a
    `timeout` to wait for others by, this process works alone.
    """

    def __init__(self, contexts: list[mx.Context], timeout: float | None = None) -> None:
        self.contexts = contexts
        self.rank = 0
        self.workers = 1
        self._keys: dict[object, int] = {}
        self._waiting: Callable[[], AbstractContextManager[None]] = nullcontext
        self._store: Any = None
        on_gpus = contexts[0].device_type == "gpu"
        self._distributed = False
        if timeout and os.environ.get("DMLC_ROLE") == "worker":
            self._distributed = True
            self._waiting = partial(_watchdog, timeout)
            with self._waiting():
                self._store = mx.kv.create("dist_device_sync" if on_gpus else "dist_sync")
            self.rank, self.workers = self._store.rank, self._store.num_workers
        elif len(contexts) > 1:
            self._store = mx.kv.create("device" if on_gpus else "local")

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def size(self) -> int:
        return self.workers * len(self.contexts)

    def leave(self) -> None:
        """Frees the store. A distributed one waits for the other workers, so all must call this."""
        with self._waiting():
            self._store = None

    def places(self) -> Iterator[tuple[int, mx.Context]]:
        """Yields this worker's contexts, each after the number of the shard that it takes."""
        return enumerate(self.contexts, self.rank * len(self.contexts))

    def shards(self, batch: Batch) -> Iterator[tuple[int, mx.Context, Batch]]:
        return ((place, ctx, batch.shard(place, self.size)) for place, ctx in self.places())

    def _key(self, name: object, first_value: mx.nd.NDArray) -> int:
        if name not in self._keys:
            self._keys[name] = len(self._keys)
            self._store.init(self._keys[name], first_value)  # the leader's value is the one kept
        return self._keys[name]

    def sum_gradients(self, parameters: Mapping[str, mx.gluon.Parameter]) -> None:
        if self._store is None:
            return
        with self._waiting():
            gradients = [parameter.list_grad() for parameter in parameters.values()]
            keys = [
                self._key(name, copies[0])
                for name, copies in zip(parameters, gradients, strict=True)
            ]
            self._store.push(keys, gradients)  # with no optimizer set, the server keeps the sum
            self._store.pull(keys, out=gradients)
            if self._distributed or any(map(is_host, self.contexts)):
                mx.nd.waitall()  # for the timeout to see it, or for the kernels to read it

    def sum(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the numbers or arrays summed over the workers in float64, alike on all."""
        if not self._distributed or not values:
            return dict(values)
        arrays = {name: np.asarray(value, np.float64) for name, value in sorted(values.items())}
        rest = np.concatenate([array.ravel() for array in arrays.values()])
        # KVStore adds in float32, so each worker fills its own row with three exact parts.
        rows = np.zeros((self.workers, 3, len(rest)), np.float32)
        with np.errstate(all="ignore"):
            for part in rows[self.rank]:
                part[:] = rest
                rest = rest - part
        shared = mx.nd.array(rows)
        with self._waiting():
            key = self._key(rows.shape, shared)
            self._store.push(key, shared)
            self._store.pull(key, out=shared)
            total = shared.asnumpy().sum(axis=(0, 1), dtype=np.float64)
        parts = np.split(total, np.cumsum([array.size for array in arrays.values()])[:-1])
        return {
            name: part.reshape(array.shape) if array.ndim else float(part[0])
            for (name, array), part in zip(arrays.items(), parts, strict=True)
        }

    def _broadcast(self, array: np.ndarray) -> np.ndarray:
        shared = mx.nd.array(array, dtype="float32")
        with self._waiting():
            self._store.pull(self._key(object(), shared), out=shared)
            return shared.asnumpy()

    def from_leader(self, work: Callable[[], T], shape: Any) -> T:
        """Runs `work` on the leader alone. Returns its result, or raises its error, on every
        worker.

        The result travels as JSON, and `shape` is its type.
        """
        if not self._distributed:
            return work()
        outcome: tuple[Any, str | None] = None, None
        try:
            if self.leads:
                outcome = work(), None
        except LmbucketError as error:
            outcome = None, str(error)
        text = np.frombuffer(msgspec.json.encode(outcome), np.uint8)
        size = int(self.sum({"size": len(text) if self.leads else 0})["size"])
        text = self._broadcast(np.resize(text, size)).astype(np.uint8)
        result, problem = msgspec.json.decode(text.tobytes())
        if problem is not None:
            raise LmbucketError(problem)
        return outcome[0] if self.leads else msgspec.convert(result, shape)

    def arrays_from_leader(self, arrays: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        if not self._distributed:
            return arrays
        shapes = self.from_leader(
            lambda: {name: array.shape for name, array in arrays.items()},
            dict[str, tuple[int, ...]],
        )
        return {
            name: self._broadcast(arrays[name] if self.leads else np.zeros(shape, np.float32))
            for name, shape in shapes.items()
        }
