"""A Transformer's layers on the kernels, over tokens that lie sequence after sequence."""

from functools import partial

import numpy as np

from lmbucket.kernels.attention import Attention
from lmbucket.kernels.layer_norm import LayerNorm
from lmbucket.kernels.native import Precision, Workspace
from lmbucket.kernels.product import JointLinear, Linear, PackedMatrix
from lmbucket.kernels.rotary import Rotation
from lmbucket.models.transformer.kv_cache import KVView
from lmbucket.models.transformer.layouts import (
    Sight,
    attention_layouts,
    causal_sight,
    token_positions,
)
from lmbucket.models.transformer.packed_operations import (
    KEY_AND_VALUE,
    QUERY,
    Kernels,
    PackedOperations,
    Tokens,
)
from lmbucket.models.transformer.recorded_step import RecordedStep, StepInputs
from lmbucket.models.transformer.spec import (
    HEAD_NORMS,
    NORMS,
    PROJECTIONS,
    Part,
    TransformerSpec,
    run_layers,
)
from lmbucket.models.transformer.tape import ParameterLookup, Tape, Tensor, gradient_of


class PackedTransformer:
    """Runs on tokens without padding. Call `set_weights` first, and again whenever the weights
    have changed. What it returns lies in its own buffers, until the next pass.

    With a `scratch` matrix, each weight is packed there just before its product. That suits
    training, where it changes at every step anyway. Without one, each is packed once and kept.
    Several that never go backward may share a `workspace`, which holds the buffers.
    """

    def __init__(
        self,
        spec: TransformerSpec,
        precision: Precision,
        scratch: PackedMatrix | None = None,
        workspace: Workspace | None = None,
    ) -> None:
        self._spec = spec
        self._keeps_packed = scratch is None
        self._recorded: RecordedStep | None = None
        layers, last = range(spec.layers), spec.layers - 1
        projections = [(layer, PROJECTIONS) for layer in layers]
        projections += [(last, QUERY), (last, KEY_AND_VALUE)]
        is_rotated = spec.rotary_frequencies or spec.qk_norm
        rotated = spec.parts(tuple(HEAD_NORMS)) if is_rotated else []
        self._frequencies = np.array(spec.rotary_frequencies, np.float32)
        self._workspace = workspace or Workspace()
        self._kernels = Kernels(
            projections={key: JointLinear(precision, scratch) for key in projections},
            linears={part: Linear(precision, scratch) for part in spec.parts(spec.linears)},
            norms={part: LayerNorm(spec.epsilon, rms=spec.rms_norm) for part in spec.parts(NORMS)},
            rotations={part: Rotation(spec.head_width, spec.epsilon) for part in rotated},
            attentions=[Attention(spec.heads, self._workspace, spec.group) for _ in layers],
        )

    def set_weights(self, weights: ParameterLookup, *, drop_unpacked: bool = False) -> None:
        """With `drop_unpacked`, each matrix is packed and let go before the next is asked for.
        No backward pass can follow then."""
        self._recorded = None
        kernels = self._kernels
        norms = self._spec.parts((*NORMS, *self._spec.head_norms))
        kernels.norm_weights = {part: weights(part) for part in norms}
        for (layer, names), projection in kernels.projections.items():
            projection.set_joint_weights([weights(Part(name, layer)) for name in names])
            if drop_unpacked:
                projection.drop_unpacked()
        for part, linear in kernels.linears.items():
            linear.set_weights(*weights(part))
            if drop_unpacked:
                linear.drop_unpacked()

    def forward(
        self,
        embedded: np.ndarray,
        lengths: np.ndarray,
        output_tokens: np.ndarray | None = None,
        seed: int | None = None,
        cache: KVView | None = None,
        *,
        sight: Sight | None = None,
        learns: bool = False,
    ) -> np.ndarray:
        """Returns the final features at the sorted indices `output_tokens`, or of all.

        `embedded` is overwritten. A `seed` turns dropout on, and prepares for `backward`.
        `learns` prepares for it without dropout. `sight` takes the place of `spec.causal`.
        """
        learns = learns or seed is not None
        if cache:
            cache = cache._replace(new_rows=cache.new_rows.astype(np.int32))
            if (
                output_tokens is None
                and sight is None
                and not learns
                and self._keeps_packed
                and (lengths == 1).all()
            ):
                return self._step(embedded.copy(), lengths, cache)
        self._recorded = None  # since its buffers may move
        if output_tokens is not None:
            output_tokens = output_tokens.astype(np.int32)
        if sight is None and self._spec.causal:
            sight = causal_sight(lengths, cache)
        layouts = attention_layouts(lengths, output_tokens, cache, sight)
        tokens = Tokens(*layouts, output_tokens, self._turns(lengths, cache), cache)
        tape, inputs = Tape(self._workspace, learns=learns), Tensor(embedded)
        ops = PackedOperations(self._spec, self._kernels, tokens, tape, seed)
        features = run_layers(ops, self._spec, inputs)
        if learns:
            self._training_pass = tape, inputs, features
        return features.values

    def backward(self, d_features: np.ndarray, gradients: ParameterLookup) -> np.ndarray:
        """Adds to the parameters' `gradients`, and returns the gradient of `embedded`."""
        tape, inputs, features = self._training_pass
        tape.backward(features, d_features, gradients)
        return gradient_of(inputs)

    def _turns(self, lengths: np.ndarray, cache: KVView | None) -> np.ndarray:
        """Returns each token's rotary cosines and then sines. Angles are rounded to float32, as
        they were when the checkpoints were trained."""
        if not len(self._frequencies):
            return np.zeros((lengths.sum(), 0), np.float32)
        angles = token_positions(lengths, cache).astype(np.float32)[:, None] * self._frequencies
        return np.hstack([np.cos(angles), np.sin(angles)]) * np.float32(self._spec.rotary_scale)

    def _step(self, embedded: np.ndarray, lengths: np.ndarray, cache: KVView) -> np.ndarray:
        """One new token for each sequence, where Python would otherwise be much of the time."""
        layouts = attention_layouts(lengths, None, cache, None)  # it sees every key anyway
        turns = self._turns(lengths, cache)
        inputs = StepInputs(embedded, turns, layouts[0], cache.tables, cache.new_rows)
        if self._recorded and self._recorded.fits(inputs):
            self._recorded.replay(inputs)
        else:
            self._recorded = None  # also if the new one is interrupted
            tokens, tape = Tokens(*layouts, None, turns, cache), Tape(self._workspace, learns=False)
            ops = PackedOperations(self._spec, self._kernels, tokens, tape)
            self._recorded = RecordedStep(partial(self._run, ops, embedded), inputs)
        return self._recorded.features

    def _run(self, ops: PackedOperations, embedded: np.ndarray) -> np.ndarray:
        return run_layers(ops, self._spec, Tensor(embedded)).values
