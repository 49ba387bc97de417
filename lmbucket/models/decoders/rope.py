"""The settings of rotary positions, under transformers' names, and the frequencies that follow."""

import math
from typing import Literal

import msgspec
import numpy as np

from lmbucket.errors import LmbucketError

_NEEDED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor", "original_max_position_embeddings"),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


class Rope(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    # "dynamic" changes nothing within the original positions, and the window stays within those.
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    rope_theta: float = 10_000.0
    partial_rotary_factor: float = 1.0  # the share of a head's features that turn
    factor: float | None = None  # by which the context was stretched
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None  # these two are for llama3, and the rest for yarn
    high_freq_factor: float | None = None
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def check(self, head_width: int, positions: int) -> None:
        for name in ("rope_theta", "partial_rotary_factor", *_NEEDED[self.rope_type]):
            value = getattr(self, name)
            if value is None or not 0 < value < math.inf:
                raise LmbucketError(f"rotary positions need a positive {name}, not {value!r}")
        if self.rope_theta <= 1:
            raise LmbucketError(f"rope_theta must be above 1, not {self.rope_theta!r}")
        turned = self._turned(head_width)
        if turned % 2 or not 0 < turned <= head_width:
            raise LmbucketError(
                f"rotary positions turn pairs of a head's {head_width} features, and cannot turn "
                f"{turned}; change the number of heads, or partial_rotary_factor"
            )
        if self.rope_type == "dynamic" and positions > (self.original_max_position_embeddings or 0):
            raise LmbucketError("rope_type dynamic is for the original positions; lower max_length")

    def _turned(self, head_width: int) -> int:
        return int(head_width * self.partial_rotary_factor)

    def frequencies(self, head_width: int) -> tuple[float, ...]:
        """Returns each pair's angle for one position. Late positions magnify any rounding, so the
        steps are rounded to float32, as in transformers."""
        turned = self._turned(head_width)
        exponents = np.arange(0, turned, 2, dtype=np.float32) / np.float32(turned)
        plain = np.reciprocal((self.rope_theta ** exponents.astype(float)).astype(np.float32))
        stretched = self._stretched_shares(plain.astype(float))
        mixed = plain * (1 - stretched) + plain / np.float32(self.factor or 1) * stretched
        return tuple(mixed.astype(np.float32).tolist())

    def _stretched_shares(self, frequencies: np.ndarray) -> np.ndarray:
        """Returns how far each frequency moves towards itself over `factor`, from 0 to 1."""
        positions, pairs = self.original_max_position_embeddings or 0, len(frequencies)
        if self.rope_type == "llama3":
            revolutions = positions * frequencies / (2 * math.pi)
            return _ramp(-revolutions, -(self.high_freq_factor or 0), -(self.low_freq_factor or 0))
        if self.rope_type != "yarn":
            return np.full(pairs, float(self.rope_type == "linear"))
        # The pairs that make so many revolutions over the original positions.
        first, last = (
            pairs * math.log(positions / (revolutions * 2 * math.pi), self.rope_theta)
            for revolutions in (self.beta_fast or 32, self.beta_slow or 1)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        return _ramp(np.arange(pairs), max(first, 0), min(last, 2 * pairs - 1))

    @property
    def scale(self) -> float:
        """What yarn multiplies the turned features by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor or 1, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth


def _ramp(values: np.ndarray, start: float, stop: float) -> np.ndarray:
    """Rises in a line from 0 at `start` to 1 at `stop`."""
    return np.clip((values - start) / (stop - start or 1e-3), 0, 1)
