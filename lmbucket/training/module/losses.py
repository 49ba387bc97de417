"""The loss of each real label, and the checks that MXNet leaves out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lmbucket.backend import NDArray, mx
from lmbucket.errors import LmbucketError
from lmbucket.iterators.arrays import to_ndarray
from lmbucket.models.graphs.graph import cause_of
from lmbucket.models.perplexity import perplexity
from lmbucket.numpy_mode import as_classic, in_current_mode
from lmbucket.randomness import keyed_generator
from lmbucket.training.module.guards import LayoutError

_Softmax = mx.gluon.loss.SoftmaxCrossEntropyLoss


def softmax_losses(outputs: NDArray, labels: np.ndarray) -> NDArray:
    return -outputs.log_softmax().pick(to_ndarray(labels, outputs.context))


def _is_plain_softmax(loss: Any) -> bool:
    """Returns whether it is Gluon's cross-entropy over classes, with its default settings."""
    if type(loss) is not _Softmax:
        return False
    is_unweighted = not loss._weight or loss._weight == 1
    return bool(loss._sparse_label and not loss._from_logits and is_unweighted)


class LabelLoss:
    """A Gluon loss that gives one value for each label.

    `loss` is called with outputs of (labels, width) and with the labels. None stands for the
    softmax's cross-entropy.
    """

    def __init__(self, loss: Any) -> None:
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise LmbucketError(f"loss must be a Gluon loss, such as L2Loss(), not {loss!r}")
        self._loss: Any = loss
        self._by_class = loss is None or (isinstance(loss, _Softmax) and loss._sparse_label)
        self.is_softmax = loss is None or _is_plain_softmax(loss)
        self._reads_logits: dict[int, bool] = {}  # by width

    @contextmanager
    def _rows_first(self) -> Iterator[None]:
        """Makes the loss read rows first, without its cached graph, which can lose gradients."""
        if not isinstance(self._loss, mx.gluon.loss.Loss):
            yield
            return
        changes = {"_active": False, "_batch_axis": 0}
        if self._by_class:
            changes["_axis"] = -1
        before = {name: getattr(self._loss, name) for name in changes}
        vars(self._loss).update(changes)
        try:
            yield
        finally:
            vars(self._loss).update(before)

    def describe(self) -> Any:
        """Returns the loss's name and numeric settings, for a run's identity."""
        if self.is_softmax:
            return "softmax"
        with self._rows_first():
            attributes = dict(getattr(self._loss, "__dict__", {}))
        settings = {
            name: value
            for name, value in attributes.items()
            if type(value) in (int, float, bool) and name != "_active"
        }
        return {"name": getattr(self._loss, "__name__", type(self._loss).__name__), **settings}

    def width(self, shape: tuple[int, ...], labels: np.ndarray) -> int:
        """Returns how many outputs the block gives for each label. `shape` is that of them all."""
        leading = labels.shape, (labels.size,)
        if shape[:-1] in leading:
            return shape[-1]
        if shape in leading and not self._by_class:
            if isinstance(self._loss, _Softmax | mx.gluon.loss.KLDivLoss):
                raise LmbucketError(
                    "this loss wants a distribution, and each label is one number; give classes "
                    "as labels, and a loss that makes its distributions from them"
                )
            return 1
        if labels.ndim == 2 and shape[:-1] == labels.shape[::-1]:
            raise LayoutError(
                f"the block returned shape {shape} for labels of shape {labels.shape}, so one is "
                "in layout 'TN' and the other in 'NT'; swap the axes of its output"
            )
        raise LmbucketError(
            f"the block returned shape {shape} for labels of shape {labels.shape}; it must give a "
            "row of logits for each label (use Dense with flatten=False, and the iterator's layout)"
        )

    def reads_logits(self, width: int) -> bool:
        """Returns whether the loss is blind to a constant added to all outputs, as a softmax is.

        A loss with label smoothing is of this kind, and its block then has a perplexity.
        """
        if self.is_softmax or width == 1:
            return self.is_softmax
        if width not in self._reads_logits:
            outputs = keyed_generator(0, "logits").normal(size=(2, width)).astype(np.float32)
            try:
                with mx.autograd.pause():
                    plain, shifted, doubled = (
                        self(to_ndarray(trial), np.array([0, width - 1])).asnumpy()
                        for trial in (outputs, outputs + 3, outputs * 2)
                    )
                verdict = np.allclose(plain, shifted, 1e-4, 1e-5) and (plain != doubled).any()
            except Exception:  # it has no use for such outputs, or for classes
                verdict = False
            self._reads_logits[width] = bool(verdict)
        return self._reads_logits[width]

    def checked(self, labels: np.ndarray, width: int) -> np.ndarray:
        """Returns the labels. Raises for a class out of range, which MXNet would clip."""
        if not (self._by_class or self.reads_logits(width)):
            return labels
        if labels.dtype.kind == "f":
            fractions = labels[labels != labels.round()]
            if fractions.size:
                raise LmbucketError(
                    f"label {fractions[0]:g} is not a class; give the module a loss"
                )
        outside = labels[(labels < 0) | (labels >= width)]
        if outside.size:
            label = int(outside[0])
            raise LmbucketError(
                f"label {label} is outside the block's {width} outputs; give the block an output "
                f"for each class, or pass ignore_label={label} if such labels should not count"
            )
        return labels.astype(np.int32, copy=False)

    def __call__(self, outputs: NDArray, labels: np.ndarray) -> NDArray:
        if self.is_softmax:
            return softmax_losses(outputs, labels)
        try:
            targets = to_ndarray(labels.astype(outputs.dtype), outputs.context)
            with self._rows_first():
                losses = as_classic(self._loss(in_current_mode(outputs), in_current_mode(targets)))
            problem = f"shape {losses.shape}" if losses.size != len(labels) else ""
        except mx.MXNetError as error:
            problem = cause_of(error)
        if problem:
            raise LmbucketError(
                f"the loss gave {problem} for outputs {outputs.shape} and labels {labels.shape}; "
                "it must give one value for each label"
            )
        return losses

    def totals(self, total: float, count: float, nll: float | None = None) -> dict[str, Any]:
        """Returns a summed loss as the fields of a result: tokens, and nll, perplexity or loss.

        `nll` is the sum of the softmax's losses, where that is not `total` and is known.
        """
        if not count:
            raise LmbucketError("the iterator gave no real label; check the data and invalid_label")
        results: dict[str, Any] = {"tokens": int(count)}
        if self.is_softmax:
            nll = total
        if nll is not None:
            results |= {"nll": nll, "perplexity": perplexity(nll, int(count))}
        return results if self._loss is None else results | {"loss": total / count}
