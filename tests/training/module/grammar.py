"""Blocks drawn from a grammar, with batches for them, and plain Gluon's answer for each."""

from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from lmbucket import BucketingModule
from lmbucket.backend import gluonnlp, mx

nn, rnn, nlp = mx.gluon.nn, mx.gluon.rnn, gluonnlp().model
WORDS, WIDTH, PADDING = 11, 6, -1


class Drawn(mx.gluon.HybridBlock):
    """A list of steps, each of which adds a value to a pool. Every value has the batch's two axes
    and then WIDTH, so any of them can feed any step.

    With the `habit` "asks a shape" it cannot be traced. With "reads a value" it also has MXNet
    catch up on its recording, after one of its steps.
    """

    bucket_key = None
    habit = None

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
        kinds += ["draw_cells"] * 4 + ["draw_encoder"] * 3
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
        self.read_step = self.below(len(self.steps))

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
            mx.gluon.Block.register_child(self, earlier[-1])  # which takes any block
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

    def new_cell(self, width=WIDTH, depth=0, steps_alone=False):
        """A cell from WIDTH to `width`. One that is to be stepped alone cannot read both ways."""
        kinds = ["single"] * (2 + 2 * depth)
        if width == WIDTH:
            kinds += ["stack", "stack", "residual"] + ["both ways"] * (not steps_alone)
        kind = self.pick(*kinds)
        if kind == "stack":
            stack = self.pick(rnn.HybridSequentialRNNCell, *[rnn.SequentialRNNCell] * (not depth))()
            for _ in range(self.pick(1, 2, 2)):
                stack.add(self.new_cell(WIDTH, depth + 1, steps_alone))
                if self.pick(False, True):
                    stack.add(rnn.DropoutCell(0))
            return stack
        if kind == "residual":
            return rnn.ResidualCell(self.new_cell(WIDTH, depth + 1, steps_alone))
        if kind == "both ways":
            return rnn.BidirectionalCell(self.new_cell(2, 1), self.new_cell(WIDTH - 2, 1))
        return self.pick(
            lambda: rnn.LSTMCell(width, input_size=WIDTH),
            lambda: rnn.GRUCell(width, input_size=WIDTH),
            lambda: rnn.RNNCell(width, self.pick("tanh", "relu", "softsign"), input_size=WIDTH),
            lambda: mx.gluon.contrib.rnn.LSTMPCell(5, width, input_size=WIDTH),
        )()

    def first_states(self, F, cell, y):
        """States that are made from `y`, and so need a gradient."""
        summary = F.tanh(y.mean(axis=self.time))
        return [summary.slice_axis(1, 0, info["shape"][1]) for info in cell.state_info()]

    def draw_cells(self):
        cell = self.layer("cells", self.new_cell)
        merges, with_lengths = self.pick(True, True, False, None), self.pick(True, True, False)
        as_list, with_states, uses_last = (self.pick(False, False, True) for _ in range(3))
        # Batch-major, Gluon's own BidirectionalCell fails on lengths unless told whether to merge.
        is_told = isinstance(cell, rnn.BidirectionalCell) and merges is not None
        if "Bidirectional" in repr(cell) and self.layout == "NT" and not is_told:
            with_lengths = False

        def step(F, x, y):
            steps, lengths = self.bucket_key, self.run.lengths if with_lengths else None
            if as_list:
                x = [x.slice_axis(self.time, at, at + 1).squeeze(self.time) for at in range(steps)]
            states = self.first_states(F, cell, y) if with_states else None
            x, states = cell.unroll(steps, x, states, self.layout + "C", merges, lengths)
            self.run.merged.append(not isinstance(x, list))
            x = F.stack(*x, axis=self.time) if isinstance(x, list) else x
            if not uses_last:
                return x
            last = F.concat(*states, dim=1).mean(axis=1, keepdims=True)
            return F.broadcast_add(x, last.expand_dims(self.time))

        return step

    def draw_stepped_cell(self):
        cell = self.layer("stepped", lambda: self.new_cell(steps_alone=True))

        def step(F, x, y):
            states, outputs = self.first_states(F, cell, y), []
            for at in range(self.bucket_key):
                output, states = cell(
                    x.slice_axis(self.time, at, at + 1).squeeze(self.time), states
                )
                outputs.append(output)
            return F.stack(*outputs, axis=self.time)

        return step

    def new_encoder(self):
        sizes = {"units": WIDTH, "hidden_size": WIDTH + 1, "num_heads": self.pick(1, 2, 3)}
        whole = {"num_layers": self.pick(1, 2), "max_length": 7}
        biases = {"attention_use_bias": self.pick(False, True)}
        activation = self.pick("relu", "gelu", "approx_gelu", "tanh")
        encoder = self.pick(
            lambda: nlp.TransformerEncoder(**sizes, **whole, norm_inputs=self.pick(True, False)),
            lambda: nlp.BERTEncoder(**sizes, **whole, activation=activation, layer_norm_eps=1e-5),
            lambda: nlp.TransformerEncoderCell(**sizes, **biases, activation=activation),
            lambda: nlp.TransformerEncoderCell(**sizes, attention_proj_use_bias=True),
            lambda: nlp.bert.BERTEncoderCell(**sizes),
        )()
        for name, parameter in encoder.collect_params().items():
            if 0 in parameter.shape:
                parameter.shape = parameter.shape[0], WIDTH + name.endswith("ffn_2_weight")
        return encoder

    def draw_encoder(self):
        encoder = self.layer("encoder", self.new_encoder)
        is_bert = isinstance(encoder, nlp.BERTEncoder | nlp.bert.BERTEncoderCell)
        with_lengths = self.pick(True, True, False)
        sight = self.pick(
            None,
            lambda distance: distance >= 0,
            lambda distance: distance > 0,  # the first query sees nothing
            lambda distance: distance.abs() < 2,
            lambda distance: (distance >= 0) / (1 + distance.abs()),
        )

        def control(F, x, lengths):
            """A cell's mask, or for BERT's the number of keys that each query sees."""
            if sight is None:
                return None
            rows = F.ones_like(x.sum(axis=2)).swapaxes(0, 1 - self.time)
            times = F.contrib.arange_like(rows, axis=1)
            seen = sight(F.broadcast_sub(times.reshape((1, -1, 1)), times.reshape((1, 1, -1))))
            if lengths is not None:
                rows = F.SequenceMask(rows, lengths, True, axis=1)
            mask = F.broadcast_mul(seen, rows.expand_dims(1))
            return F.stop_gradient((mask > 0).sum(axis=2).astype("int32") if is_bert else mask)

        def step(F, x, y):
            lengths = self.run.lengths if with_lengths else None
            other_axis = self.time if is_bert else 1 - self.time
            turned = x.swapaxes(0, other_axis)
            if isinstance(encoder, nlp.BERTEncoder | nlp.TransformerEncoder):
                return encoder(turned, valid_length=lengths)[0].swapaxes(0, other_axis)
            return encoder(turned, control(F, x, lengths))[0].swapaxes(0, other_axis)

        return step

    def draw_convolution(self):
        def make():
            size, dilation = self.pick(1, 3, 5), self.pick(1, 1, 2)
            options = {"use_bias": self.pick(True, False), "groups": self.pick(1, 1, 1, 2)}
            padding = size // 2 * dilation
            return nn.Conv1D(WIDTH, size, 1, padding, dilation, in_channels=WIDTH, **options)

        layer = self.layer("convolution", make)
        pool = self.pick(
            lambda F, x: x,
            lambda F, x: F.broadcast_add(x, x.max(axis=2, keepdims=True)),
            lambda F, x: F.broadcast_add(x, F.Pooling(x, (1,), "max", global_pool=True)),
        )

        def step(F, x, y):
            pooled = pool(F, layer(x.transpose((1 - self.time, 2, self.time))))
            return pooled.transpose((2, 0, 1) if self.time == 0 else (0, 2, 1))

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
            lambda F, x, y: F.where(x > 0.2, x, 1 - y),
            lambda F, x, y: F.contrib.div_sqrt_dim(F.relu(x)) + F.zeros_like(x),
            lambda F, x, y: x.slice_axis(2, 1, 2).broadcast_axes(2, WIDTH),
            lambda F, x, y: F.stack(x, y, axis=3).sum(axis=3),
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

        def reversed_within(F, x, y):
            lengths = self.run.lengths
            turned = F.SequenceReverse(x.swapaxes(0, time), lengths, lengths is not None)
            return turned.swapaxes(0, time)

        def first_step(F, x, y):
            end = (1, None, None) if time == 0 else (None, 1, None)
            return F.broadcast_add(y, x.slice((0, 0, 0), end))

        return self.pick(
            reversed_within,
            first_step,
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
        self.run = _Run(lengths, others, list(others), [])
        if self.habit:
            assert ids.shape[self.time] == self.bucket_key
        for number, (step, first, second) in enumerate(self.steps):
            pool.append(step(F, pool[first], pool[second]))
            if self.habit == "reads a value" and number == self.read_step:
                pool[-1].asnumpy()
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
    merged: list  # whether each call of unroll gave one array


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
            self.batches.append(
                mx.io.DataBatch(
                    data + states, [labels], bucket_key=int(steps), provide_data=described
                )
            )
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
            block.bucket_key = batch.bucket_key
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
    return steps, outputs, block.run.merged


def by_the_module(seed, habit=None, **options):
    (block, data, learned), steps, totals = drawn(seed), [], [0.0]
    block.habit = habit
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
    return steps, outputs, block.run.merged, module.swaps
