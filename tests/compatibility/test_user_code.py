"""MXNet and GluonNLP give a user's code what they gave it on NumPy 1.23.5."""

import gzip
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmbucket import BucketingModule, BucketSentenceIter, temperature_weights
from lmbucket.backend import gluonnlp, mx
from lmbucket.errors import LmbucketError
from lmbucket.training.module.saved_numbers import numbers_of, restored
from tests.compatibility import programs

FIXTURE = Path(__file__).parents[1] / "fixtures" / "numpy1-results.json.gz"
RECORDED = json.loads(gzip.decompress(FIXTURE.read_bytes()))
KINDS = st.sampled_from([int, np.int32, np.int64])
pytestmark = pytest.mark.filterwarnings("ignore")


def roughly(recorded):
    """The tolerance is for other CPUs' rounding."""
    if isinstance(recorded, dict):
        return {name: roughly(part) for name, part in recorded.items()}
    if isinstance(recorded, list):
        return [roughly(part) for part in recorded]
    return pytest.approx(recorded, rel=1e-4, abs=1e-5) if isinstance(recorded, float) else recorded


@pytest.mark.parametrize("name", RECORDED)
def test_a_program_gives_what_it_gave_on_numpy_1(name):
    assert programs.run(name) == roughly(RECORDED[name])


def test_every_program_was_recorded():
    assert set(programs.PROGRAMS) == set(RECORDED)


@given(st.data(), st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_numpy_scalars_in_shapes_and_slices_act_as_in_numpy(data, sizes):
    def scalar(number):
        return data.draw(KINDS)(number)

    shape = tuple(map(scalar, sizes))
    axes = tuple(map(scalar, data.draw(st.permutations(range(len(sizes))))))
    starts = [data.draw(st.integers(0, size - 1)) for size in sizes]
    key = tuple(
        slice(scalar(start), None, scalar(data.draw(st.integers(1, 3)))) for start in starts
    )
    flat = np.arange(np.prod(sizes), dtype=np.float32)
    expected = flat.reshape(shape)[key].transpose(axes)
    for library in mx.nd, mx.np:
        values = library.array(flat).reshape(shape)[key].transpose(axes)
        np.testing.assert_array_equal(values.asnumpy(), expected)
        assert values.shape == expected.shape
    begin, step = [part.start for part in key], [part.step for part in key]
    symbol = mx.sym.var("x").reshape(shape).slice(begin=begin, end=shape, step=step).transpose(axes)
    np.testing.assert_array_equal(symbol.eval(x=mx.nd.array(flat))[0].asnumpy(), expected)


def test_a_resumed_metric_goes_on_in_float64():
    metric = mx.metric.Loss()
    metric.update(None, mx.nd.array([2**26]))
    resumed = restored(mx.metric.Loss(), json.loads(json.dumps(numbers_of(metric))))
    resumed.update(None, mx.nd.array([1]))
    assert float(resumed.sum_metric) == 2**26 + 1


def test_a_metrics_totals_neither_wrap_round_nor_stall():
    class Total(mx.metric.EvalMetric):
        sum_metric = 0.0  # which hides anything of that name in EvalMetric

        def update(self, value, count):
            self.sum_metric += value
            self.num_inst += count

    metric = Total("total")
    for value in (2**26, 1, 1, 1):
        metric.update(np.float32(value), np.int32(2**30))
    assert (float(metric.sum_metric), int(metric.num_inst)) == (2**26 + 3, 2**32)


def test_numpys_named_results_come_back_as_arrays():
    matrix = np.array([[1, 2], [3, 5]], np.float32)
    q, r = mx.np.linalg.qr(mx.np.array(matrix))
    np.testing.assert_allclose(mx.np.dot(q, r).asnumpy(), matrix, atol=1e-5)


def test_an_initializer_may_be_scaled_by_a_float32():
    layer = mx.gluon.nn.Dense(3, weight_initializer=mx.init.Uniform(0.5 * np.float32(3)))
    assert "1.5" in layer(mx.sym.var("x")).tojson()
    with pytest.raises(TypeError, match="not JSON serializable"):
        mx.init.Uniform(object()).dumps()


def test_a_fit_in_a_folder_takes_numpys_scalars(tmp_path):
    block = mx.gluon.nn.HybridSequential()
    block.add(mx.gluon.nn.Embedding(5, 2), mx.gluon.nn.Dense(5, flatten=False))
    data = BucketSentenceIter.from_sentences([[1, 2, 3]] * 4, 2)
    settings = {"clip": np.float32(0.5), "num_epoch": np.int64(2), "accumulate": np.int32(2)}
    assert len(BucketingModule(block).fit(data, out=tmp_path, **settings)) == 2


def test_a_float32_temperature_gives_the_shares_of_a_float():
    sizes = {"a": 3, "b": 9}
    shares = temperature_weights(sizes, np.float32(3))
    assert list(map(float, shares.values())) == list(temperature_weights(sizes, 3.0).values())


@pytest.mark.parametrize("name", ["mirr", "npv", "pmt", "ppmt", "pv", "rate"])
def test_a_function_that_is_only_there_for_the_import_raises(name):
    with pytest.raises(LmbucketError, match=f"removed {name}.*numpy-financial"):
        getattr(mx.np.fallback, name)(0.1, [1, 2])


def test_an_image_is_packed(monkeypatch):
    encoded = np.frombuffer(b"picture", np.uint8)
    opencv = SimpleNamespace(IMWRITE_JPEG_QUALITY=1, imencode=lambda *_: (True, encoded))
    monkeypatch.setattr(mx.recordio, "cv2", opencv)
    record = mx.recordio.pack_img(mx.recordio.IRHeader(0, 1, 2, 0), np.zeros((2, 2)))
    assert mx.recordio.unpack(record)[1] == b"picture"


def test_spacy_is_found_without_pkg_resources(monkeypatch):
    def load(language, disable):
        return lambda text: [SimpleNamespace(text=word) for word in text.split()]

    monkeypatch.setitem(sys.modules, "spacy", SimpleNamespace(__version__="3.8.2", load=load))
    monkeypatch.setitem(sys.modules, "pkg_resources", None)
    assert gluonnlp().data.SpacyTokenizer()("the sun") == ["the", "sun"]
