"""MXNet's own `BucketingModule`, unchanged, on our iterators."""

import subprocess
import sys

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, DummyIter, LmbucketError
from lmbucket.backend import mx

SENTENCES = [[1, 2], [3, 4, 5, 6], [7], [8, 9, 1]]
ROUNDED_BY_FLOAT32 = 2**24 + 1

COMPARE_CLASSES = """
import importlib, inspect, pkgutil
import lmbucket  # on a current NumPy, MXNet imports only after it
import mxnet as mx

def attributes():
    return {
        (kind.__module__, kind.__name__, name): value
        for package in (mx.mod, mx.mod.executor_group, mx.io, mx.gluon, mx.gluon.nn, mx.gluon.rnn)
        for _, kind in inspect.getmembers(package, inspect.isclass)
        for name, value in vars(kind).items()
    }

before = attributes()
for module in pkgutil.walk_packages(lmbucket.__path__, "lmbucket."):
    is_python = module.module_finder.find_spec(module.name).origin.endswith(".py")
    if is_python and not module.name.endswith("__main__"):
        importlib.import_module(module.name)
after = attributes()
assert ("mxnet.module.bucketing_module", "BucketingModule", "switch_bucket") in before
changed = [name for name in before | after if before.get(name) is not after.get(name)]
assert not changed, changed
"""


def test_importing_every_module_changes_none_of_mxnets_classes():
    subprocess.run([sys.executable, "-c", COMPARE_CLASSES], check=True)


def batches(sentences=SENTENCES, **options):
    return BucketSentenceIter.from_sentences(sentences, 2, [2, 4, 6], layout="NT", **options)


def bigrams(_):
    flow = mx.sym.Embedding(mx.sym.var("data"), input_dim=10, output_dim=10, name="table")
    labels = mx.sym.var("softmax_label").reshape((-1,))
    loss = mx.sym.SoftmaxOutput(flow.reshape((-1, 10)), labels, use_ignore=True, ignore_label=0)
    return loss, ["data"], ["softmax_label"]


@pytest.mark.parametrize("bound_with", ["our descriptions", "pairs", "default DataDescs"])
def test_it_learns_however_it_was_bound(bound_with):
    module, data = mx.mod.BucketingModule(bigrams, 6), batches()
    if bound_with == "pairs":
        module.bind([("data", (2, 6))], [("softmax_label", (2, 6))])
    elif bound_with == "default DataDescs":
        module.bind([mx.io.DataDesc("data", (2, 6))], [mx.io.DataDesc("softmax_label", (2, 6))])
    metric = mx.metric.Perplexity(0)
    module.fit(data, eval_metric=metric, num_epoch=9, optimizer_params={"learning_rate": 5})
    assert metric.get_global()[1] < 1.5


def ids_seen_by_the_module(data, bound=None):
    """Returns the ids in the last data array, as a stock module's symbol gets them."""
    names = [description.name for description in data.provide_data]

    def symbol(_):
        return mx.sym.Group([mx.sym.identity(mx.sym.var(name)) for name in names]), names, None

    module, seen = mx.mod.BucketingModule(symbol, data.default_bucket_key), set()
    module.bind(bound or data.provide_data, for_training=False)
    module.init_params()
    for batch in data:
        batch.provide_label = None
        module.forward(batch, is_train=False)
        seen.update(module.get_outputs()[-1].asnumpy().ravel().tolist())
    return seen


@pytest.mark.parametrize("role", ["sentences", "aligned", "separate", "targets"])
def test_ids_that_float32_would_round_arrive_whole_or_are_refused(role):
    large = [[ROUNDED_BY_FLOAT32] * len(sentence) for sentence in [[1, 2], [3, 4, 5, 6]] * 2]
    small = [[1] * len(sentence) for sentence in large]
    options = {
        "sentences": {"sentences": large},
        "aligned": {"sentences": small, "inputs": {"more": large}, "aligned": ["more"]},
        "separate": {"sentences": small, "inputs": {"more": large}},
        "targets": {"sentences": small, "targets": large},
    }[role]
    data = batches(**options)
    assert ids_seen_by_the_module(data) - {0} == {ROUNDED_BY_FLOAT32}
    assert data.provide_label[0].dtype == np.int32
    with pytest.raises(LmbucketError, match="float32 would round ids up to 16,777,217"):
        batches(**options, dtype="float32")


def test_classes_are_described_as_floats_beside_large_ids():
    data = batches([[ROUNDED_BY_FLOAT32], [1]], labels=[0, 1])
    assert (data.provide_data[0].dtype, data.provide_label[0].dtype) == (np.int32, np.float32)


def test_a_module_that_is_bound_for_integers_needs_that_dtype():
    bound = [mx.io.DataDesc("data", (2, 6), np.int32)]
    assert ids_seen_by_the_module(batches(dtype="int32"), bound) == set(range(10))
    with pytest.raises(RuntimeError, match="dtype does not match"):
        ids_seen_by_the_module(batches(), bound)


def test_our_own_module_shows_a_block_int32_ids_alone():
    seen = set()

    class Bigrams(mx.gluon.Block):
        def __init__(self):
            super().__init__()
            self.table = mx.gluon.nn.Embedding(10, 4)
            self.decoder = mx.gluon.nn.Dense(10, flatten=False)  # its shape awaits a first call

        def forward(self, ids):
            seen.add(ids.dtype)
            return self.decoder(self.table(ids))

    BucketingModule(Bigrams(), hybridize=False).fit(DummyIter(batches(), 1))
    assert seen == {np.int32}
