"""Blocks drawn from a grammar, with batches for them, and plain Gluon's answer for each."""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from lmbucket import BucketingModule
from lmbucket.backend import mx

nn, rnn = mx.gluon.nn, mx.gluon.rnn
WORDS, WIDTH, PADDING = 11, 6, -1


class Drawn(mx.gluon.HybridBlock):
    """A list of steps, each of which adds a value to a pool. Every value has the batch's two axes
    and then WIDTH, so any of them can feed any step."""

    def __init__(self, seed):
        super().__init__()
        self.random = np.random.default_rng(seed)
        self.layout = self.pick("TN", "NT")
        self.time = self.layout.index("T")
        self.second_input = self.pick(None, None, "ids", "features")
        self.has_lengths, self.labels_tokens = self.pick(False, False, True), self.pick(1, 1, 1, 0)
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.other_embedding = self.pick(self.embedding, nn.Embedding(WORDS, WIDTH))
        self.made, self.steps, self.story, self.state_shapes = {}, [], [], []
        size = 1 + bool(self.second_input)
        kinds = [name for name in dir(self) if name.startswith("draw_")]
        kinds += ["draw_recurrent"] * 4 + ["draw_sum"] * 3 + ["draw_dense"] * 2
        for _ in range(self.random.integers(1, 9)):
            self.story.append(kind := self.pick(*kinds))
            # The latest value is the likeliest, so that most steps lead to the output.
            first, second = self.pick(size - 1, size - 1, self.below(size)), self.below(size)
            self.steps.append((getattr(self, kind)(), first, second))
            size += 1
        self.ending = self.pick(
            "dense", "dense", "tied", "flat", "scaled", "skip", "turned", "none"
        )
        shared = self.embedding.params if self.ending == "tied" else None
        self.decoder = self.dense(WORDS, params=shared)
        self.further_outputs = [self.below(size) for _ in range(self.pick(0, 0, 1, 2))]
        self.classes = WIDTH if self.ending == "none" else WORDS

    def pick(self, *choices):
        return choices[self.below(len(choices))]

    def below(self, count):
        return int(self.random.integers(count))

    def dense(self, units=WIDTH, in_units=WIDTH, **options):
        use_bias = self.pick(True, True, False)
        return nn.Dense(units, use_bias=use_bias, flatten=False, in_units=in_units, **options)

    def layer(self, kind, make):
        """A new layer, or now and then one of this kind once more."""
        earlier = self.made.setdefault(kind, [])
        if not earlier or self.pick(True, True, False):
            earlier.append(make())
            self.register_child(earlier[-1])
            return earlier[-1]
        return self.pick(*earlier)

    def new_recurrent(self):
        ways = self.pick(1, 1, 2)
        options = {"layout": self.pick("TNC", "NTC"), "bidirectional": ways == 2}
        kind, more = self.pick(
            (rnn.LSTM, {}), (rnn.GRU, {}), (rnn.RNN, {"activation": "tanh"}), (rnn.RNN, {})
        )
        return kind(WIDTH // ways, self.pick(1, 1, 2), input_size=WIDTH, **options, **more)

    def recur(self, layer, x, states=None):
        turns = layer._layout[:2] != self.layout
        result = layer(x.swapaxes(0, 1) if turns else x, states)
        x, states = (result, None) if states is None else result
        return x.swapaxes(0, 1) if turns else x, states

    def draw_recurrent(self):
        layer = self.layer("recurrent", self.new_recurrent)
        return lambda F, x, y: self.recur(layer, x)[0]

    def draw_given_states(self):
        """States that are inputs. Its last ones are outputs, and may start a second reading."""
        layer, twice = self.layer("recurrent", self.new_recurrent), self.pick(False, True)
        first = len(self.state_shapes)
        self.state_shapes += [info["shape"] for info in layer.state_info()]
        own = slice(first, len(self.state_shapes))

        def step(F, x, y):
            x, self.run.new_states[own] = self.recur(layer, x, self.run.states[own])
            return self.recur(layer, y, self.run.new_states[own])[0] if twice else x

        return step

    def draw_dense(self):
        activation = self.pick(None, "relu", "tanh", "sigmoid")
        layer = self.layer("dense", lambda: self.dense(activation=activation))
        return lambda F, x, y: layer(x)

    def draw_small_layer(self):
        make = self.pick(
            lambda: nn.LayerNorm(in_channels=WIDTH),
            lambda: nn.LayerNorm(in_channels=WIDTH, epsilon=1e-12),
            lambda: nn.BatchNorm(axis=2, in_channels=WIDTH),
            *(nn.PReLU, nn.GELU, nn.ELU, nn.Swish, lambda: nn.Dropout(0)),
        )
        layer = self.layer("small", make)
        return lambda F, x, y: layer(x)

    def draw_function(self):
        return self.pick(
            lambda F, x, y: 0.5 * F.tanh(x),
            lambda F, x, y: F.log(x.square() + 0.5),
            lambda F, x, y: F.softmax(x, axis=-1),
            lambda F, x, y: F.L2Normalization(x + 3, mode="spatial"),
            lambda F, x, y: F.identity(x),
            lambda F, x, y: F.stop_gradient(x),
            lambda F, x, y: x + F.stop_gradient(F.tanh(x) - x),
            lambda F, x, y: x.reshape((-3, 0)).reshape_like(y),
            lambda F, x, y: x.swapaxes(0, 2).swapaxes(2, 0),
            lambda F, x, y: x.expand_dims(0).squeeze(axis=0),
            lambda F, x, y: F.concat(*reversed(list(x.split(2, axis=2))), dim=2),
        )

    def draw_sum(self):
        return self.pick(
            lambda F, x, y: x + y,
            lambda F, x, y: y + x,
            lambda F, x, y: x - 0.5 * y,
            lambda F, x, y: F.add_n(x, y, x),
            lambda F, x, y: F.broadcast_add(x, F.tanh(y) * 0.5),
        )

    def draw_product(self):
        return self.pick(
            lambda F, x, y: x * y,
            lambda F, x, y: F.sigmoid(x) * y + (1 - F.sigmoid(x)) * x,
            lambda F, x, y: x / (y.square() + 1),
            lambda F, x, y: F.broadcast_mul(x, y.mean(axis=2, keepdims=True)),
        )

    def draw_concatenation(self):
        layer = self.layer("wide", lambda: self.dense(in_units=2 * WIDTH))
        return lambda F, x, y: layer(F.concat(x, y, dim=2))

    def draw_over_time(self):
        time = self.time

        def attention(F, x, y):
            x, y = x.swapaxes(0, 1 - time), y.swapaxes(0, 1 - time)
            weights = F.softmax(F.batch_dot(x, y, transpose_b=True))
            return F.batch_dot(weights, y).swapaxes(0, 1 - time)

        def masked(F, x, y):
            lengths = self.run.lengths
            return x if lengths is None else F.SequenceMask(x, lengths, True, axis=time)

        return self.pick(
            attention,
            masked,
            lambda F, x, y: F.broadcast_add(y, x.mean(axis=time, keepdims=True)),
            lambda F, x, y: F.broadcast_mul(y, F.tanh(x.sum(axis=time, keepdims=True))),
            lambda F, x, y: F.broadcast_add(y, x.slice_axis(time, -1, None)),
            lambda F, x, y: F.softmax(x, axis=time),
            lambda F, x, y: F.reverse(x, axis=time),
        )

    def hybrid_forward(self, F, ids, *others):
        others, pool = list(others), [self.embedding(ids)]
        if self.second_input:
            second = others.pop(0)
            pool.append(self.other_embedding(second) if self.second_input == "ids" else second)
        lengths = others.pop(0) if self.has_lengths else None
        self.run = _Run(lengths, others, list(others))
        for step, first, second in self.steps:
            pool.append(step(F, pool[first], pool[second]))
        further = [pool[number] for number in self.further_outputs]
        return self.logits(F, pool[-1], pool[0], lengths), self.run.new_states, further

    def logits(self, F, x, embedded, lengths):
        if not self.labels_tokens:
            if lengths is None:
                return self.decoder(x.mean(axis=self.time))
            return self.decoder(F.SequenceLast(x, lengths, True, axis=self.time))
        may_be_cut_off = self.second_input == "features" or "draw_function" in self.story
        return {
            "none": lambda: x + embedded if may_be_cut_off else x,
            "flat": lambda: self.decoder(x.reshape((-3, 0))),
            "scaled": lambda: self.decoder(x) / 2,
            "skip": lambda: self.decoder(x) + self.decoder(embedded),
            "turned": lambda: self.decoder(x.swapaxes(0, 1)).swapaxes(0, 1),
        }.get(self.ending, lambda: self.decoder(x))()


@dataclass
class _Run:
    lengths: object
    states: list
    new_states: list


class Batches(mx.io.DataIter):
    """Two windows, the second of which goes on from the first one's states."""

    invalid_label = PADDING

    def __init__(self, block):
        random, layout = block.random, block.layout
        rows = int(random.integers(1, 6))
        self.init_states = [(layers, rows, width) for layers, _, width in block.state_shapes]
        states = [mx.nd.array(random.normal(size=shape)) for shape in self.init_states]
        self.batches, self.served = [], 0
        for number, steps in enumerate(random.integers(1, 8, 2)):
            lengths = random.integers(1, steps + 1, rows)
            real = np.arange(steps) < lengths[:, None]
            arrays = [np.where(real, random.integers(WORDS, size=real.shape), PADDING)]
            if block.second_input == "ids":
                arrays.append(random.integers(WORDS, size=real.shape))
            elif block.second_input:
                arrays.append(random.normal(size=(rows, steps, WIDTH)))
            labels = random.integers(block.classes, size=real.shape)
            counted = real & (random.random(real.shape) < 0.8)
            counted[0, 0] = True
            labels = np.where(counted, labels, PADDING) if block.labels_tokens else labels[:, 0]
            *data, labels = (
                mx.nd.array(array.swapaxes(0, 1) if layout == "TN" and array.ndim > 1 else array)
                for array in [*arrays, *[lengths] * block.has_lengths, labels]
            )
            layouts = [layout if array.ndim > 1 else "N" for array in data] + ["TNC"] * len(states)
            described = [
                mx.io.DataDesc("data", array.shape, layout=own)
                for array, own in zip(data + states, layouts, strict=True)
            ]
            self.batches.append(mx.io.DataBatch(data + states, [labels], provide_data=described))
            if states:
                self.batches[-1].continues = number

    def reset(self):
        self.served = 0

    def next(self):
        if self.served == len(self.batches):
            raise StopIteration
        self.served += 1
        return self.batches[self.served - 1]


def drawn(seed):
    """The block, its batches, and the parameters that are not to be frozen."""
    block, learned = Drawn(seed), []
    block.initialize()
    # Something must be left to learn, also where the output comes from given features alone.
    never_frozen = [block.embedding.weight]
    if block.second_input == "features":
        never_frozen.append(block.decoder.weight)
    for parameter in block.collect_params().values():
        if parameter.grad_req != "null":
            parameter.set_data(mx.nd.array(block.random.normal(0, 0.5, parameter.shape)))
            if block.random.random() < 0.9 or parameter in never_frozen:
                learned.append(parameter)
    return block, Batches(block), learned


def gradients(parameters):
    return [parameter.grad().asnumpy() for parameter in parameters]


@patch.object(mx.nd, "stop_gradient", mx.nd.NDArray.detach)  # which cannot crash MXNet
def by_plain_gluon(seed):
    """Each window's summed loss and gradients in training; then the outputs in prediction.

    Nothing is frozen here, since MXNet gives a bias no gradient beside a frozen weight.
    """
    (block, data, learned), steps, outputs = drawn(seed), [], []
    for training in (True, False):
        states = []
        for batch in data.batches:
            inputs = batch.data[: len(batch.data) - len(states)]
            labels = batch.label[0].asnumpy().ravel()
            real = mx.nd.array(np.flatnonzero(labels != PADDING))
            with mx.autograd.record() if training else mx.autograd.pause():
                logits, states, _ = block(*inputs, *(state.detach() for state in states))
                rows = logits.reshape((labels.size, -1))
                losses = -rows.log_softmax().pick(batch.label[0].reshape(-1)).take(real)
                mean = losses.mean()
            if training:
                mean.backward()
                steps.append((losses.sum().asscalar(), gradients(learned)))
            else:
                outputs.append(rows.asnumpy())
    return steps, outputs


def by_the_module(seed, **options):
    (block, data, learned), steps, totals = drawn(seed), [], [0.0]
    for parameter in set(block.collect_params().values()) - set(learned):
        parameter.grad_req = "null"
    module = BucketingModule(block, **options)

    def note(place):
        totals.append(place.locals["nll"])
        steps.append((totals[-1] - totals[-2], gradients(learned)))

    module.fit(
        data, optimizer="sgd", optimizer_params={"learning_rate": 0}, batch_end_callback=note
    )
    outputs = [own.asnumpy().reshape(-1, own.shape[-1]) for own in module.predict(data)]
    return steps, outputs, module.swaps
