"""Layers that are recognised by their class: what the drawn blocks cannot show of them."""

import json
from functools import partial
from itertools import cycle

import numpy as np
import pytest

from lmbucket import BucketingModule, LmbucketError
from lmbucket.backend import gluonnlp, mx
from lmbucket.kernels.gates import Gates
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.product import Linear
from lmbucket.kernels.recurrent import PackedRecurrent
from lmbucket.models.graphs.graph import SymbolGraph
from lmbucket.models.graphs.swaps.convolution import Convolution
from lmbucket.models.transformer.packed import PackedTransformer
from lmbucket.models.weights import get_weights, named_parameters
from lmbucket.training.module.agreement import Check
from lmbucket.training.module.python_state import layers
from tests.training.module import fused_blocks
from tests.training.module.blocks import nn, rnn
from tests.training.module.fused_blocks import FUSED, SIZES, is_on_kernels, nlp, untraced
from tests.training.module.test_first_run import assert_as_on_arrays
from tests.training.module.test_kept_fit import Stop
from tests.training.module.test_kernels import batches, fitted

pytestmark = pytest.mark.usefixtures("no_report")
STILL = {"optimizer": "sgd", "optimizer_params": {"learning_rate": 0}}
WAYS_OF_CALLING = [lambda block: block, untraced]
both_ways_of_calling = pytest.mark.parametrize(
    "written", WAYS_OF_CALLING, ids=["traced", "recorded"]
)


@pytest.mark.parametrize(("name", "written"), list(zip(FUSED, cycle(WAYS_OF_CALLING))))
def test_a_fit_with_dropout_resumes_bit_for_bit(name, written, tmp_path):
    make, operator = FUSED[name]

    def fit(stop=None, **kept):
        module = BucketingModule(written(make(rate=0.3)))

        def callback(_):
            if module.steps == stop:
                raise Stop

        module.fit(batches(), num_epoch=2, batch_end_callback=callback, **kept)
        assert is_on_kernels(module, operator)
        return get_weights(module.block)

    with pytest.raises(Stop):
        fit(3, out=tmp_path, checkpoint_every=2)
    np.testing.assert_equal(fit(stop=1, out=tmp_path), fit())


@pytest.mark.parametrize("name", FUSED)
def test_under_dropout_the_gradient_is_that_of_the_loss(name):
    block = fused_blocks.initialized(FUSED[name][0](rate=0.3), next(batches()))
    learned = [own for own in block.collect_params().values() if own.grad_req != "null"]

    def loss(seed=0):
        (epoch,) = BucketingModule(block, seed=seed).fit(batches(), num_batch=1, **STILL)
        return epoch["nll"] / epoch["tokens"]

    assert loss(seed=1) != loss()
    start, gradients = (
        [own.data().copy() for own in learned],
        [own.grad().copy() for own in learned],
    )
    norm = np.linalg.norm([gradient.norm().asscalar() for gradient in gradients])
    ends = []
    for step in (0.003, -0.003):
        for parameter, values, gradient in zip(learned, start, gradients, strict=True):
            parameter.set_data(values + step / norm * gradient)
        ends.append(loss())
    assert (ends[0] - ends[1]) / 0.006 == pytest.approx(norm, rel=0.02)


@pytest.mark.parametrize("name", ["unrolled", "both ways", "bert"])
def test_dropout_moves_the_outputs_as_far_as_gluons_does(name):
    batch = next(batches())
    block = fused_blocks.initialized(FUSED[name][0](rate=0.2), batch)
    real = np.flatnonzero(batch.label[0].asnumpy())
    undropped = block(batch.data[0]).asnumpy().reshape(-1, 10)[real]

    def distance(**options):
        seen = []
        metric = mx.metric.CustomMetric(lambda _, outputs: seen.append(outputs) or 0)
        module = BucketingModule(block, invalid_label=0, **options)
        module.fit(Repeated(batch), eval_metric=metric, **STILL)
        return np.square(np.array(seen) - mx.nd.array(undropped).softmax().asnumpy()).mean()

    assert distance() == pytest.approx(distance(kernels=False, hybridize=False), rel=0.2)


class Repeated(mx.io.DataIter):
    def __init__(self, batch):
        self.rest = [batch] * 40

    def next(self):
        if not self.rest:
            raise StopIteration
        return self.rest.pop()


@both_ways_of_calling
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("unrolled", PackedRecurrent),
        ("both ways", PackedRecurrent),
        ("transformer", PackedTransformer),
        ("bert", PackedTransformer),
        ("causal", PackedTransformer),
    ],
)
def test_no_padding_reaches_the_kernels(name, kernel, written, monkeypatch):
    forward, tokens = kernel.forward, []

    def counting(self, *given, **options):
        tokens.append(len(next(own for own in given if isinstance(own, np.ndarray))))
        return forward(self, *given, **options)

    monkeypatch.setattr(kernel, "forward", counting)
    monkeypatch.setattr(Check, "__call__", lambda *_: None)
    data = batches()
    BucketingModule(written(FUSED[name][0]())).fit(data)
    # A sentence's last word has no label. Only a layer that looks ahead has to read it.
    labels, words = 44, sum(int((batch.data[0] != 0).sum().asscalar()) for batch in batches())
    ahead = {"unrolled": 0, "causal": 0, "both ways": 1}.get(name, 2)
    assert sum(tokens) == ahead * words + (2 - ahead) * labels


@both_ways_of_calling
@pytest.mark.parametrize(
    ("name", "kernel", "method"),
    [
        ("unrolled", PackedRecurrent, "backward"),
        ("stepped", Gates, "backward"),
        ("transformer", PackedTransformer, "forward"),
        ("bert", PackedTransformer, "backward"),
        ("convolved", Convolution, "backward"),
        ("convolved", LayerNorm, "forward"),
        ("convolved", Linear, "input_gradient"),
    ],
)
def test_a_kernel_that_goes_wrong_is_caught(name, kernel, method, written, monkeypatch):
    right = getattr(kernel, method)

    def wrong(self, *given, **options):
        if kernel is Convolution:
            return None
        result = right(self, *given, **options)
        np.asarray(result[-1] if kernel is Gates else result)[...] *= 1.2
        return result

    monkeypatch.setattr(kernel, method, wrong)
    assert "than plain Gluon" in assert_as_on_arrays(lambda: written(FUSED[name][0]()))


class Halved(rnn.GRUCell):
    def hybrid_forward(self, F, *given, **parameters):
        output, states = super().hybrid_forward(F, *given, **parameters)
        return output / 2, states


class Named(rnn.GRUCell):
    """It adds to its base, and computes the same."""

    def __init__(self):
        super().__init__(8)

    def describe(self):
        return "a GRU"


class Doubled(nlp.PositionwiseFFN):
    def hybrid_forward(self, F, inputs):
        return 2 * super().hybrid_forward(F, inputs)


def changed(change, **options):
    cell = nlp.TransformerEncoderCell(**SIZES, **options)
    change(cell)
    return fused_blocks.causal(cell=cell)


def with_weight_drop():
    cell = rnn.LSTMCell(8, input_size=8)
    gluonnlp().model.utils.apply_weight_drop(cell, ".*h2h_weight", rate=1e-9)
    return fused_blocks.unrolled(cell=cell)


def negate(cell):
    cell.proj.hybrid_forward = lambda F, x, weight: (
        -nn.Dense.hybrid_forward(cell.proj, F, x, weight)
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: fused_blocks.unrolled(cell=Halved(8)), "it overrides GRUCell.hybrid_forward"),
        (
            lambda: fused_blocks.unrolled(cell=fused_blocks.stack(rnn.LSTMCell(8), Halved(8))),
            "its Halved overrides GRUCell.hybrid_forward",
        ),
        (lambda: fused_blocks.unrolled(cell=rnn.LSTMCell(8, activation="relu")), "activations"),
        (lambda: fused_blocks.unrolled(cell=rnn.ZoneoutCell(rnn.GRUCell(8))), "no ZoneoutCell"),
        (with_weight_drop, "weight drop"),
        (
            lambda: changed(lambda cell: setattr(cell.ffn, "__class__", Doubled)),
            "its ffn overrides",
        ),
        (lambda: changed(negate), "overrides Dense.hybrid_forward"),
        (lambda: changed(id, scaled=False), "only scaled dot-product"),
        (lambda: changed(id, use_residual=False), "no residual"),
        (lambda: changed(id, output_attention=True), "attention weights"),
        (lambda: changed(lambda cell: setattr(cell.layer_norm, "_epsilon", 0.3)), "epsilon"),
        (lambda: fused_blocks.unrolled(cell=Named()), None),
    ],
)
def test_a_layer_that_computes_something_else_stays_as_it_is(make, reason, monkeypatch, caplog):
    monkeypatch.setattr(Check, "__call__", lambda *_: None)
    said = assert_as_on_arrays(make)
    if reason is None:
        assert "stock" not in said
    else:
        assert reason in said and reason in caplog.text


@pytest.mark.parametrize("name", ["unrolled", "stepped", "bert"])
def test_the_block_exports_and_saves_as_if_nothing_had_been_fused(name, tmp_path):
    def exported(kernels):
        block = FUSED[name][0]()
        fitted(block, batches(), kernels, settings={"learning_rate": 0})
        block.export(str(tmp_path / "block"))
        block.save_parameters(str(tmp_path / "saved"))
        names = {own.name: path for path, own in named_parameters(block).items()} | {"data": "data"}
        graph = SymbolGraph.parse((tmp_path / "block-symbol.json").read_text(), names)
        saved = {path: own.asnumpy() for path, own in mx.nd.load(str(tmp_path / "saved")).items()}
        return json.loads(graph.text), saved, [sorted(vars(layer)) for _, layer in layers(block)]

    np.testing.assert_equal(exported(kernels=None), exported(kernels=False))


@both_ways_of_calling
@pytest.mark.parametrize("name", FUSED)
def test_precision_reaches_the_layers_before_the_output(name, written):
    block = written(FUSED[name][0]())
    vars(block)["decoder"] = lambda flow: flow.repeat(2, axis=-1)  # which has no product
    del block._children["decoder"]
    fused_blocks.initialized(block, next(batches()))
    exact, rounded = (
        BucketingModule(block, precision=precision).score(batches())["nll"]
        for precision in ("float32", "int8")
    )
    assert exact != rounded == pytest.approx(exact, rel=0.02)


def test_fit_says_in_one_line_what_runs_on_the_kernels(caplog):
    def body(self, F, flow, _):
        filtered = self.filters(flow.expand_dims(1)).sum(axis=1)
        return self.decoder(self.cell.unroll(self.bucket_key, filtered, None, "TNC", True)[0])

    filters = nn.Conv2D(64, (1, 3), padding=(0, 1), use_bias=False)
    module = BucketingModule(fused_blocks.Keyed(body, cell=rnn.GRUCell(8), filters=filters))
    module.fit(batches(), batches(), num_epoch=2)
    # For each token: 512 x 3 in the filters, 8 for their sum, and 432 + 80 + 8 on the kernels.
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == [
        "the kernels do 25.1% of the block's arithmetic; the largest part left is Convolution of "
        "filters.weight, because the kernels have only Conv1D in the layout NCW"
    ]


def test_a_length_past_the_batch_is_refused_where_mxnet_would_read_past_its_arrays():
    def body(self, F, flow, lengths):
        _, (last,) = self.cell.unroll(self.bucket_key, flow, None, "TNC", True, lengths + late[0])
        return self.decoder(F.broadcast_add(flow, last.expand_dims(0)))

    late = [0]
    module = BucketingModule(fused_blocks.Keyed(body, cell=rnn.GRUCell(8)))
    module.fit(batches())
    late[0] = 20
    with pytest.raises(LmbucketError, match=r"valid length of \d+ is more than the batch's"):
        module.fit(batches())


@both_ways_of_calling
@pytest.mark.parametrize("pool", [nn.GlobalMaxPool1D, partial(nn.MaxPool1D, 3, 1, 1)])
def test_max_pooling_passes_the_check_though_mxnet_has_no_gradient_for_it_in_prediction(
    pool, written
):
    def body(self, F, flow, _):
        filtered = self.filters(flow.transpose((1, 2, 0)))
        pooled = self.norm(self.drop(self.pool(filtered)))
        return self.decoder(F.broadcast_add(filtered, pooled).transpose((2, 0, 1)))

    def make():
        parts = {"filters": nn.Conv1D(8, 1), "norm": nn.BatchNorm(), "drop": nn.Dropout(1e-9)}
        return written(fused_blocks.Keyed(body, pool=pool(), **parts))

    assert "than plain Gluon" not in assert_as_on_arrays(make)
