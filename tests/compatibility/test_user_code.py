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

from lmbucket.backend import gluonnlp, mx
from lmbucket.errors import LmbucketError
from lmbucket.training.module.places import numbers_of, restored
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
