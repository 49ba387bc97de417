"""Operators that give no gradient back, behind which MXNet's own backward pass can crash."""

import pytest

from lmbucket import BucketingModule
from lmbucket.backend import mx
from tests.training.module.test_held_state import SGD, Scaled, assert_same, batches, plain_loop

USES = {
    "stop": lambda F, h: F.stop_gradient(h),
    "mask": lambda F, h: h > 0,
    "zeros": lambda F, h: F.zeros_like(h) + 2,
    "argmax": lambda F, h: F.one_hot(F.argmax(h, -1), 4),
    "topk": lambda F, h: F.topk(h, k=2, ret_typ="mask"),
    "rounded": lambda F, h: F.round(9 * h),
}


class Gated(Scaled):
    def __init__(self, use, is_reference=False):
        super().__init__(use=use, is_reference=is_reference)
        self.body = mx.gluon.nn.HybridSequential()
        self.body.add(mx.gluon.nn.Dense(4, flatten=False, in_units=4))
        self.body.add(mx.gluon.rnn.GRU(4, layout="NTC", input_size=4))
        self.body.initialize(mx.init.Uniform(0.5))
        if is_reference:
            self.body.collect_params().setattr("grad_req", "null")

    def hybrid_forward(self, F, ids):
        features = self.embedding(ids)
        hidden = self.body(features) + features
        return self.output(features * self.use(F, hidden.detach() if self.is_reference else hidden))


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {"kernels": kernels}) for name in USES for kernels in (True, False)]
    + [("stop", {"hybridize": False, "kernels": kernels}) for kernels in (None, False)],
)
def test_a_body_that_gets_no_gradient_stays_as_it_is(name, options, caplog):
    block = Gated(USES[name])
    BucketingModule(block, **options).fit(batches(2), **SGD)
    assert_same(block, plain_loop(Gated(USES[name], is_reference=True), batches(2)))
    assert "runs on arrays" not in caplog.text
