"""Blocks of many shapes, over ten words, for comparing the kernels with stock operators."""

from lmbucket.backend import mx

nn, rnn = mx.gluon.nn, mx.gluon.rnn


class Hybrid(mx.gluon.HybridBlock):
    """`body(self, F, embedded, *states)`, over layers that are given by name."""

    def __init__(self, body, words=10, *, tied=False, **layers):
        super().__init__()
        self.body, self.embedding = body, nn.Embedding(words, 8)
        shared = self.embedding.params if tied else None
        self.decoder = nn.Dense(words, flatten=False, params=shared)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def hybrid_forward(self, F, ids, *states):
        return self.body(self, F, self.embedding(ids), *states)


def plain(self, F, flow):
    return self.decoder(self.rnn(flow))


def residual(self, F, flow):
    return self.decoder(self.norm(flow + self.rnn(flow)))


def pooled(self, F, flow):
    flow = self.rnn(flow)
    return self.decoder(F.broadcast_add(flow, flow.mean(axis=0, keepdims=True)))


def logits_twice(self, F, flow):
    logits = self.decoder(self.rnn(flow))
    return logits + F.reverse(logits, axis=0) * 0.5


def logarithm(self, F, flow):
    return self.decoder(F.log(self.rnn(flow).square() + 0.1))


def squeezed_in(self, F, flow):
    """Its Dense layer lies between two stock operators."""
    return F.softsign(self.decoder(F.softsign(flow)))


def encoder_decoder(self, F, flow):
    zeros = self.rnn.begin_state(4, func=F.zeros)
    _, states = self.rnn(flow, zeros)
    return self.decoder(self.second(flow, states)[0])


def flattened(self, F, flow):
    return self.decoder(self.rnn(flow).swapaxes(0, 1)).swapaxes(0, 1).reshape((-3, 0))


def reused(self, F, flow):
    left, right = self.rnn(flow).split(2, axis=-1)
    return self.decoder(self.rnn(F.concat(right, left, dim=2)))


def stopped(self, F, flow):
    order = F.argsort(flow, axis=-1) * 0.1
    return self.decoder(self.second(F.stop_gradient(self.rnn(flow)) + order))


def with_states(self, F, flow, *states):
    flow, states = self.rnn(flow, list(states))
    return self.decoder(flow), states


class Raw(mx.gluon.HybridBlock):
    """The operators themselves: one flat vector, a learned first state and no bias."""

    def __init__(self):
        super().__init__()
        self.table = self.params.get("table", shape=(10, 8))
        self.flat = self.params.get("flat", shape=(2 * 3 * 8 * 18,), init=mx.init.Normal(0.4))
        self.first = self.params.get("first", shape=(2, 1, 8))

    def hybrid_forward(self, F, ids, table, flat, first):
        flow = F.Embedding(ids, table, input_dim=10, output_dim=8)
        first = first.broadcast_to((2, 4, 8))
        flow = F.RNN(flow, flat * 2, first, state_size=8, num_layers=2, mode="gru")
        return F.FullyConnected(flow, table, num_hidden=10, no_bias=True, flatten=False)


class WordModel(mx.gluon.Block):
    """Not a HybridBlock, and with its states in one list, as in Gluon's examples."""

    def __init__(self, words=10, dropout=0.0):
        super().__init__()
        self.encoder, self.drop = nn.Embedding(words, 8), nn.Dropout(dropout)
        self.rnn, self.decoder = rnn.LSTM(8, 2, dropout=dropout), nn.Dense(words)

    def forward(self, inputs, hidden):
        output, hidden = self.rnn(self.drop(self.encoder(inputs)), hidden)
        return self.decoder(self.drop(output).reshape((-1, 8))), hidden


class Unrolled(mx.gluon.HybridBlock):
    bucket_key = None

    def __init__(self, words=10):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(words, 8), rnn.GRUCell(8, input_size=8)
        self.decoder = nn.Dense(words, in_units=8)

    def hybrid_forward(self, F, ids, state):
        flow = self.embedding(ids)
        flow, _ = self.cell.unroll(self.bucket_key, flow, [state], "TNC", merge_outputs=True)
        return self.decoder(flow.reshape((-1, 8)))


class Untraceable(mx.gluon.Block):
    def __init__(self, words=10):
        super().__init__()
        self.embedding, self.decoder = nn.Embedding(words, 8), nn.Dense(words, flatten=False)

    def forward(self, ids):
        return self.decoder(self.embedding(ids) / ids.shape[0])


def lstm_states(layers=1, rows=4):
    return [(name, (layers, rows, 8)) for name in "hc"]
