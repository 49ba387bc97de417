"""A loaded model sees each change to its block's weights once, and pays nothing otherwise."""

import copy
import threading

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, LmbucketError, LoadedModel, load_model
from lmbucket.backend import mx, numpy_view
from lmbucket.models import write_counts
from lmbucket.models.folder import save_model
from lmbucket.models.weights import get_weights, named_parameters, set_weights, weights_of
from tests.inference.models import random_model, time_major

KINDS = ["lstm", "gpt", "bert"]
TEXT = "a b c d"


def stored(kind, folder):
    save_model(folder, random_model(kind))
    return load_model(folder)


def score_of_a_new_model(kind, block):
    model = random_model(kind)
    set_weights(model.block, get_weights(block), "test")
    return LoadedModel(model).score(TEXT).logprob


def inner_matrix(block):
    endings = "h2h_weight", "expand.weight", "ffn_1.weight"
    return next(p for name, p in named_parameters(block).items() if name.endswith(endings))


def by_set_data(block, row, folder):
    inner_matrix(block).set_data(inner_matrix(block).data() * 2)


def through_a_view_taken_earlier(block, row, folder):
    row += mx.nd.arange(len(row))


def in_new_arrays(block, row, folder):
    block.collect_params().reset_ctx(mx.cpu())
    by_set_data(block, row, folder)


def by_a_trainer(block, row, folder):
    matrix = inner_matrix(block)
    with mx.autograd.record():
        loss = matrix.data().square().sum()
    loss.backward()
    mx.gluon.Trainer([matrix], "sgd", {"learning_rate": 0.3}).step(1)


def by_load_parameters(block, row, folder):
    other = copy.deepcopy(block)
    by_set_data(other, row, folder)
    other.save_parameters(str(folder / "other.params"))
    block.load_parameters(str(folder / "other.params"))


CHANGES = [
    by_set_data,
    through_a_view_taken_earlier,
    in_new_arrays,
    by_a_trainer,
    by_load_parameters,
]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_next_call_sees_a_change_and_later_ones_pack_nothing(kind, change, tmp_path, packings):
    model = stored(kind, tmp_path)
    before = model.score(TEXT).logprob
    packings.clear()
    row = inner_matrix(model.block).data()[1]
    assert model.score(TEXT).logprob == before and not packings
    change(model.block, row, tmp_path)
    after = model.score(TEXT).logprob
    assert after != before and packings
    packings.clear()
    assert model.score(TEXT).logprob == after and not packings
    assert after == score_of_a_new_model(kind, model.block)


def test_a_new_layer_is_seen(tmp_path):
    model = stored("gpt", tmp_path)
    before = model.score(TEXT).logprob
    model.block.last_norm = mx.gluon.nn.LayerNorm(in_channels=8)
    model.block.last_norm.initialize()
    assert before != model.score(TEXT).logprob == score_of_a_new_model("gpt", model.block)


def test_fit_is_seen_through_any_block_that_shares_a_parameter(tmp_path):
    """Its update runs in C, of which MXNet's engine knows nothing."""
    model = stored("lstm", tmp_path)
    shares_the_embedding = mx.gluon.nn.HybridSequential()
    shares_the_embedding.add(model.block.embedding, mx.gluon.nn.Dense(10, flatten=False))
    data = BucketSentenceIter.from_sentences([[3, 4, 5, 6]] * 4, 2)
    module, scores = BucketingModule(shares_the_embedding), set()
    for _ in range(3):
        module.fit(data, num_epoch=1)
        scores.add(score := model.score(TEXT).logprob)
        assert score == score_of_a_new_model("lstm", model.block)
    assert len(scores) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_from_numpy_is_seen_though_a_call_came_in_its_middle(kind, tmp_path, monkeypatch):
    """MXNet counts the write, and then copies. Here another thread scores between the two."""
    model = stored(kind, tmp_path)
    matrix, before = inner_matrix(model.block), model.score(TEXT).logprob
    memory, doubled = numpy_view(matrix.data()), matrix.data().asnumpy() * 2
    copy_from_cpu = mx.base._LIB.MXNDArraySyncCopyFromCPU

    def slow_copy(*arguments):
        monkeypatch.undo()
        status = copy_from_cpu(*arguments)
        memory[:] = doubled / 2
        other = threading.Thread(target=model.score, args=(TEXT,))
        other.start()
        other.join()
        memory[:] = doubled
        return status

    monkeypatch.setattr(mx.base._LIB, "MXNDArraySyncCopyFromCPU", slow_copy)
    matrix.set_data(doubled)
    assert mx.base._LIB.MXNDArraySyncCopyFromCPU is copy_from_cpu
    assert before != model.score(TEXT).logprob == score_of_a_new_model(kind, model.block)


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_that_was_cast_is_refused_until_it_is_cast_back(kind, tmp_path):
    model = stored(kind, tmp_path)
    before = model.score(TEXT).logprob
    model.block.cast("float64")
    with pytest.raises(LmbucketError, match="is float64"):
        model.score(TEXT)
    model.block.cast("float32")
    assert model.score(TEXT).logprob == before


def test_a_write_behind_mxnets_back_needs_saying(tmp_path):
    model = stored("gpt", tmp_path)
    memory = numpy_view(inner_matrix(model.block).data())
    before = model.score(TEXT).logprob
    memory *= 2
    model.scorer().weights_changed()
    assert before != model.score(TEXT).logprob == score_of_a_new_model("gpt", model.block)


def test_running_the_block_changes_no_score(tmp_path):
    """MKLDNN may rearrange a weight's memory as an operator reads it."""
    model = stored("lstm", tmp_path)
    before = model.score(TEXT).logprob
    model.block(time_major([[2, 3, 4]] * 40))[0].wait_to_read()
    assert model.score(TEXT).logprob == before


def test_a_copy_of_a_block_has_weights_of_its_own():
    block = random_model("gpt", output_bias=True).block
    weights_of(block).view(block.decoder.bias, mx.cpu())
    other = copy.deepcopy(block)
    numpy_view(other.decoder.bias.data(), awaits_readers=False)[:] = 7
    assert (weights_of(other).view(other.decoder.bias, mx.cpu()) == 7).all()
    assert not (weights_of(block).view(block.decoder.bias, mx.cpu()) == 7).any()


def test_the_count_rises_with_writes_alone():
    array = mx.nd.zeros((3, 2))
    before = write_counts.write_count(array)
    (array + 1).asnumpy()
    assert write_counts.write_count(array) == before
    array.reshape(-1)[2:4] = np.ones(2)
    assert write_counts.write_count(array) > before


def test_an_unknown_build_of_mxnet_is_slow_and_right(tmp_path, monkeypatch):
    monkeypatch.setattr(write_counts, "_has_known_layout", lambda: False)
    model = stored("gpt", tmp_path)
    block, before = model.block, model.score(TEXT).logprob
    by_set_data(block, None, tmp_path)
    assert before != model.score(TEXT).logprob == score_of_a_new_model("gpt", block)
