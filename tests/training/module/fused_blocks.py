"""Small language models of each kind of layer that is fused. Their ids are time-major."""

from lmbucket.backend import gluonnlp, mx
from tests.training.module.blocks import Hybrid, nn, rnn

nlp = gluonnlp().model
SIZES = {"units": 8, "hidden_size": 12, "num_heads": 2}


class Keyed(Hybrid):
    bucket_key = None

    def hybrid_forward(self, F, ids, *states):
        lengths = (ids != 0).astype("float32").sum(axis=0)
        return self.body(self, F, self.embedding(ids), lengths)


def stack(*cells):
    stacked = rnn.HybridSequentialRNNCell()
    for cell in cells:
        stacked.add(cell)
    return stacked


def unrolled(words=10, rate=0.0, cell=None):
    def body(self, F, flow, _):
        return self.decoder(self.cell.unroll(self.bucket_key, flow, None, "TNC", True)[0])

    top = rnn.ResidualCell(rnn.GRUCell(8))
    return Keyed(body, words, cell=cell or stack(rnn.LSTMCell(8), rnn.DropoutCell(rate), top))


def both_ways(words=10, rate=0.0):
    def body(self, F, flow, lengths):
        flow = self.drop(flow)
        return self.decoder(self.cell.unroll(self.bucket_key, flow, None, "TNC", True, lengths)[0])

    cell = rnn.BidirectionalCell(rnn.LSTMCell(3), rnn.GRUCell(5))
    return Keyed(body, words, cell=cell, drop=nn.Dropout(rate, axes=(0,)))


def stepped(words=10, rate=0.0):
    def body(self, F, flow, _):
        states, outputs = self.cell.begin_state(batch_size=4, func=F.zeros), []
        for step in flow.split(self.bucket_key, axis=0, squeeze_axis=True):
            output, states = self.cell(step, states)
            outputs.append(output)
        return self.decoder(F.stack(*outputs))

    return Keyed(body, words, cell=stack(rnn.LSTMCell(8), rnn.DropoutCell(rate), rnn.GRUCell(8)))


def transformer(words=10, rate=0.0):
    def body(self, F, flow, lengths):
        return self.decoder(self.encoder(flow.swapaxes(0, 1), None, lengths)[0].swapaxes(0, 1))

    return Keyed(body, words, encoder=nlp.TransformerEncoder(**SIZES, dropout=rate))


def bert(words=10, rate=0.0):
    def body(self, F, flow, lengths):
        return self.decoder(self.encoder(flow, None, lengths)[0])

    return Keyed(body, words, encoder=nlp.BERTEncoder(**SIZES, dropout=rate))


def causal(words=10, rate=0.0, cell=None, positions=24):
    """GluonNLP's cells under a mask that hides later tokens."""

    def body(self, F, flow, _):
        times = F.contrib.arange_like(flow, axis=0)
        flow = F.broadcast_add(flow.swapaxes(0, 1), self.positions(times).expand_dims(0))
        sees = F.broadcast_greater_equal(times.reshape((1, -1, 1)), times.reshape((1, 1, -1)))
        mask = F.broadcast_mul(sees, F.ones_like(flow).sum(axis=2, keepdims=True) / 8)
        for layer in (self.lower, self.upper):
            flow, _ = layer(flow, mask)
        return self.decoder(flow).swapaxes(0, 1)

    lower, upper = (nlp.TransformerEncoderCell(**SIZES, dropout=rate) for _ in range(2))
    table = nn.Embedding(positions, 8)
    return Keyed(body, words, lower=lower, upper=cell or upper, positions=table)


def convolved(words=10, rate=0.0):
    """Its filters lie on each token and the two before it."""

    def body(self, F, flow, _):
        flow = self.filters(self.drop(flow).transpose((1, 2, 0))).slice_axis(2, 0, -2)
        return self.decoder(self.norm(self.mix(flow.transpose((2, 0, 1)))))

    layers = {"mix": nn.Dense(8, "tanh", flatten=False), "norm": nn.LayerNorm()}
    return Keyed(body, words, filters=nn.Conv1D(8, 3, padding=2), drop=nn.Dropout(rate), **layers)


def untraced(block):
    """The same block, which now asks its input for a shape."""
    body = block.body
    block.body = lambda self, F, flow, lengths: body(self, F, flow.reshape(flow.shape), lengths)
    return block


# How each is made, and the operator that it puts on the kernels.
FUSED = {
    "unrolled": (unrolled, "RNN"),
    "both ways": (both_ways, "RNN"),
    "stepped": (stepped, "CellGates"),
    "transformer": (transformer, "Transformer"),
    "bert": (bert, "Transformer"),
    "causal": (causal, "Transformer"),
    "convolved": (convolved, "Convolution"),
}


def is_on_kernels(module, operator):
    return any(swap.swapped and swap.operator == operator for swap in module.swaps)


def initialized(block, batch):
    """The block with seeded weights, after one call on the batch."""
    mx.random.seed(0)
    block.initialize(mx.init.Normal(0.4))
    block.bucket_key = batch.bucket_key
    block(batch.data[0])
    return block
