"""Division that rounds up, for whole numbers and arrays of them."""

from typing import Any


def ceil_div(dividend: Any, divisor: Any) -> Any:
    """Returns the quotient, rounded up. It needs no floats, and no sum that could overflow."""
    return -(-dividend // divisor)
