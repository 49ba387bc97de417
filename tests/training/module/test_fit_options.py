"""Accumulation, patience, callbacks and AdamW, against what each should come to."""

import numpy as np
import pytest

from lmbucket import BucketingModule, BucketSentenceIter, LmbucketError
from lmbucket.backend import mx
from lmbucket.models.weights import get_weights
from tests.training.module.test_bucketing_module import SEVEN, SGD, assert_same_weights, started
from tests.training.module.test_kept_fit import Stop, contents

pytestmark = pytest.mark.usefixtures("no_report")


def batches(rows, sentences=SEVEN):
    return BucketSentenceIter.from_sentences(sentences, rows, [12], shuffle=False)


@pytest.mark.parametrize(
    "options", [{}, {"kernels": False}, {"hybridize": False}, {"ctx": "cpu:0,cpu:1"}]
)
def test_accumulated_batches_take_the_step_of_one_large_batch(options):
    small, large, seen = started(), started(), []
    module = BucketingModule(small, **options)
    settings = {"num_epoch": 2, "clip": 0.3, **SGD}
    history = module.fit(batches(1), accumulate=4, batch_end_callback=seen.append, **settings)
    expected = BucketingModule(large).fit(batches(4), **settings)
    assert_same_weights(small, large)
    assert history[-1] == pytest.approx(expected[-1], rel=1e-5)
    assert module.steps == 4 and [place.nbatch for place in seen] == [*range(7)] * 2
    assert small.decoder.weight.grad_req == "write"


@pytest.mark.parametrize("kernels", [None, False])
def test_gradients_that_the_user_set_to_add_are_cleared_for_each_step(kernels):
    adding, writing = started(), started()
    adding.collect_params().setattr("grad_req", "add")
    for block in (adding, writing):
        BucketingModule(block, kernels=kernels).fit(batches(2), **SGD)
    assert_same_weights(adding, writing)


@pytest.mark.parametrize("is_kept", [False, True])
def test_patience_stops_and_leaves_the_best_weights(is_kept, tmp_path):
    held_out = batches(4, [ids[::-1] for ids in SEVEN])

    def fit():
        module = BucketingModule(started())
        options = {"num_epoch": 40, "patience": 2, "optimizer_params": {"learning_rate": 0.02}}
        history = module.fit(batches(4), held_out, out=tmp_path if is_kept else None, **options)
        return [epoch["valid_nll"] for epoch in history], module.score(held_out)["nll"]

    losses, final = fit()
    assert len(losses) == np.argmin(losses) + 3 < 40 and final == min(losses)
    assert fit() == (losses, final)
    with pytest.raises(LmbucketError, match="give eval_data"):
        BucketingModule(started()).fit(batches(4), patience=1)


def test_mxnets_own_epoch_callbacks_work(tmp_path):
    module, seen, prefix = BucketingModule(started()), [], str(tmp_path / "epoch")
    callbacks = [mx.callback.do_checkpoint(prefix), lambda *_: seen.append(module.history[-1])]
    history = module.fit(batches(4), batches(4), num_epoch=2, epoch_end_callback=callbacks)
    assert seen == history
    symbol, weights, _ = mx.model.load_checkpoint(prefix, 2)
    ids = mx.nd.array([[1, 2], [3, 4]])
    (logits,) = symbol.bind(mx.cpu(), {"data": ids, **weights}, grad_req="null").forward()
    np.testing.assert_allclose(logits.asnumpy(), module.block(ids).asnumpy(), atol=1e-6)


@pytest.mark.parametrize("kernels", [None, False])
def test_adamw_follows_its_formula(kernels):
    block, moments = started(), {}
    expected = get_weights(block)
    module = BucketingModule(block, kernels=kernels)

    def by_the_formula(_):
        for name, parameter in module._bucketed.parameters.items():
            gradient, (mean, square) = parameter.grad().asnumpy(), moments.get(name, (0, 0))
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            moments[name] = mean, square
            mean, square = mean / (1 - 0.9**module.steps), square / (1 - 0.999**module.steps)
            kept = 1 - 0.05 * 0.3 if gradient.ndim > 1 else 1
            expected[name] = kept * expected[name] - 0.05 * mean / (np.sqrt(square) + 1e-3)

    settings = {"learning_rate": 0.05, "wd": 0.3, "epsilon": 1e-3}
    module.fit(
        batches(2), optimizer="adamw", optimizer_params=settings, batch_end_callback=by_the_formula
    )
    for name, weights in get_weights(block).items():
        np.testing.assert_allclose(weights, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("grad_req", "null", "decoder.bias.grad_req was 'write' and is now 'null'"),
        ("lr_mult", 2, "decoder.bias.lr_mult was 1.0 and is now 2.0"),
    ],
)
def test_a_resume_with_other_rates_for_a_parameter_is_refused(setting, value, message, tmp_path):
    BucketingModule(started()).fit(batches(4), out=tmp_path)
    block, before = started(), contents(tmp_path)
    setattr(block.decoder.bias, setting, value)
    with pytest.raises(LmbucketError, match=message):
        BucketingModule(block).fit(batches(4), out=tmp_path, num_epoch=2)
    with pytest.raises(LmbucketError, match="accumulate was 1 and is now 2"):
        BucketingModule(started()).fit(batches(4), out=tmp_path, num_epoch=2, accumulate=2)
    assert contents(tmp_path) == before


def test_what_a_callback_froze_stays_frozen_after_a_resume(tmp_path):
    def fit(out, stop=None):
        block = started()

        def callback(epoch, *_):
            if epoch == 0:
                block.embedding.weight.grad_req, block.decoder.weight.lr_mult = "null", 0.5
            if epoch == stop:
                raise Stop

        BucketingModule(block).fit(batches(4), num_epoch=3, out=out, epoch_end_callback=callback)
        return get_weights(block)

    with pytest.raises(Stop):
        fit(tmp_path, stop=1)
    np.testing.assert_equal(fit(tmp_path), fit(None))
