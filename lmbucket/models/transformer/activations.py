"""The activations of a Transformer's feed-forward layers.

The Gluon and ONNX forms follow from the formula here. The kernels have a function for each in
kernels/csrc/activations.c, which also gives its derivative.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from lmbucket.errors import require_choice


class Activation(NamedTuple):
    # formula(F, x). It may use arithmetic, and functions that MXNet and ONNX both have, as F.exp.
    formula: Callable[[Any, Any], Any]
    hub_names: tuple[str, ...]  # what a config.json of transformers calls it


def _gelu(F: Any, x: Any) -> Any:
    return 0.5 * x * (1 + F.erf(x * 0.5**0.5))


def _approx_gelu(F: Any, x: Any) -> Any:
    return 0.5 * x * (1 + F.tanh((x + 0.044715 * x * x * x) * (2 / math.pi) ** 0.5))


ACTIVATIONS = {
    "gelu": Activation(_gelu, ("gelu", "gelu_python")),
    "approx_gelu": Activation(_approx_gelu, ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")),
    "relu": Activation(lambda F, x: F.relu(x), ("relu",)),
    "silu": Activation(lambda F, x: x * F.sigmoid(x), ("silu", "swish")),
}


def require_activation(setting: str, name: str) -> None:
    require_choice(setting, name, ACTIVATIONS)


def activation_from_hub(
    hub_name: str, setting: str, source: object, allowed: Collection[str] = ACTIVATIONS
) -> str:
    """Returns our name, among `allowed`, for what a config.json gives under `setting`."""
    our_names = {theirs: ours for ours in allowed for theirs in ACTIVATIONS[ours].hub_names}
    require_choice(f"{setting} in {source}:", hub_name, our_names)
    return our_names[hub_name]


def activation_to_hub(name: str) -> str:
    return ACTIVATIONS[name].hub_names[0]
