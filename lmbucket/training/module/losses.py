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


class LabelLoss:
    """`loss` gets (labels, width) outputs and the labels, and gives a value for each. None stands
    for the softmax's cross-entropy."""

    def __init__(self, loss: Any) -> None:
        if loss is not None and (isinstance(loss, type) or not callable(loss)):
            raise LmbucketError(f"loss must be a Gluon loss, such as L2Loss(), not {loss!r}")
        self._loss: Any = loss
        self._by_class = loss is None or (isinstance(loss, _Softmax) and loss._sparse_label)
        self.is_softmax = loss is None or (
            type(loss) is _Softmax
            and (loss._sparse_label, loss._from_logits, loss._weight or 1) == (True, False, 1)
        )
        self._reads_logits: dict[int, bool] = {}  # by width

    @contextmanager
    def _rows_first(self) -> Iterator[None]:
        """Whatever the layout was. And without Gluon's cached graph, which can lose gradients."""
        if not isinstance(self._loss, mx.gluon.loss.Loss):
            yield
            return
        changes = {"_active": False, "_batch_axis": 0} | ({"_axis": -1} if self._by_class else {})
        before = {name: getattr(self._loss, name) for name in changes}
        vars(self._loss).update(changes)
        try:
            yield
        finally:
            vars(self._loss).update(before)

    def describe(self) -> Any:
        if self.is_softmax:
            return "softmax"
        with self._rows_first():
            own = list(getattr(self._loss, "__dict__", {}).items())
        settings = {n: v for n, v in own if type(v) in (int, float, bool) and n != "_active"}
        return {"name": getattr(self._loss, "__name__", type(self._loss).__name__), **settings}

    def width(self, shape: tuple[int, ...], labels: np.ndarray) -> int:
        """How many outputs the block gives for each label."""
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
        """Whether it sees outputs as a softmax does, blind to a constant added to them all. A
        loss with label smoothing is of this kind, and its block then has a perplexity."""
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
        """MXNet would clip a class that is out of range, and carry on."""
        if not (self._by_class or self.reads_logits(width)):
            return labels
        if labels.dtype.kind == "f" and (fractions := labels[labels != labels.round()]).size:
            raise LmbucketError(f"label {fractions[0]:g} is not a class; give the module a loss")
        if (outside := labels[(labels < 0) | (labels >= width)]).size:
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
            found = f"shape {losses.shape}" if losses.size != len(labels) else ""
        except mx.MXNetError as error:
            found = cause_of(error)
        if found:
            raise LmbucketError(
                f"the loss gave {found} for outputs {outputs.shape} and labels {labels.shape}; it "
                "must give one value for each label"
            )
        return losses

    def totals(self, total: float, count: float, nll: float | None = None) -> dict[str, Any]:
        """`nll` is the sum of the softmax's losses, where that is not `total` and is known."""
        if not count:
            raise LmbucketError("the iterator gave no real label; check the data and invalid_label")
        results: dict[str, Any] = {"tokens": int(count)}
        if self.is_softmax:
            nll = total
        if nll is not None:
            results |= {"nll": nll, "perplexity": perplexity(nll, int(count))}
        return results if self._loss is None else results | {"loss": total / count}
