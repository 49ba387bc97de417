"""Every kind of model scores and generates in int16 and int8, near to plain Gluon."""

import pickle
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lmbucket import LmbucketError, load_model
from lmbucket.inference.loaded import LoadedModel
from lmbucket.kernels.product import PackedMatrix
from lmbucket.models.weights import get_weights
from tests.inference.models import KINDS, LEFT_TO_RIGHT, logprob, random_model
from tests.kernels.test_product import packed_bytes
from tests.training.support import ROOT

GPT = ROOT / "tests" / "fixtures" / "gpt2-hub"
TEXTS = ["a b c", "f", "d e a a b c f e", "c c"]
NATS = {"int16": 2e-3, "int8": 0.2}  # the most that such a text's score may move


def scores(model, texts=TEXTS):
    return np.array([score.logprob for score in model.score(texts)])


@pytest.mark.parametrize("precision", NATS)
@pytest.mark.parametrize("kind", KINDS)
def test_scores_move_a_little_and_not_with_the_batch(kind, precision):
    model = random_model(kind)
    exact = scores(LoadedModel(model))
    if kind in LEFT_TO_RIGHT:
        assert exact == pytest.approx([logprob(model, text) for text in TEXTS], abs=1e-4)
    rounded = LoadedModel(model, precision=precision)
    assert NATS[precision] / 300 < np.abs(scores(rounded) - exact).max() < NATS[precision]
    alone = [scores(rounded, [text])[0] for text in TEXTS]
    assert alone == pytest.approx(scores(rounded), abs=NATS["int16"] / 4)


@pytest.mark.parametrize("kind", LEFT_TO_RIGHT)
def test_int16_writes_the_greedy_text_of_float32(kind):
    model, options = random_model(kind), {"temperature": 0, "max_length": 8}
    expected = LoadedModel(model).generate(TEXTS, **options)
    assert LoadedModel(model, precision="int16").generate(TEXTS, **options) == expected


@pytest.mark.parametrize("precision", NATS)
def test_the_block_and_a_pickled_copy_are_not_rounded_twice(precision):
    model = load_model(GPT, precision=precision)
    before = scores(model)
    assert scores(pickle.loads(pickle.dumps(model))).tolist() == before.tolist()
    np.testing.assert_equal(get_weights(model.block), get_weights(load_model(GPT).block))
    assert scores(model).tolist() == before.tolist()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_stored_in_16_bits_stay_so_and_score_the_same(tmp_path, dtype, monkeypatch):
    folder = shutil.copytree(GPT, tmp_path / "halved")
    weights = load_file(folder / "model.safetensors")
    save_file(
        {n: array.astype(dtype) for n, array in weights.items()}, folder / "model.safetensors"
    )
    pack = PackedMatrix.pack_weight

    def scores_and_bytes(pack):
        sizes = []

        def counted(matrix, weight):
            sizes.append(packed_bytes(pack(matrix, weight)))
            return matrix

        monkeypatch.setattr(PackedMatrix, "pack_weight", counted)
        return scores(load_model(folder)).tolist(), sum(sizes)

    found, size = scores_and_bytes(pack)
    expected, whole_size = scores_and_bytes(
        lambda matrix, weight: matrix.pack(np.asarray(weight, np.float32), transposed=True)
    )
    assert found == expected and size == whole_size / 2


def test_an_unknown_precision_lists_the_choices():
    with pytest.raises(LmbucketError, match="float32, bf16, int16, int8"):
        load_model(GPT, precision="int4")
