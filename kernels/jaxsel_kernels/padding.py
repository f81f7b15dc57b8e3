"""Rounding sizes up, so that similar problems share their compiled code."""

import math


def round_up_to_size_class(size: int, per_doubling: int) -> int:
    """Round up to one of ``per_doubling`` sizes between consecutive powers of two."""
    step = max(1, 2 ** (int(size).bit_length() - 1) // per_doubling)
    return math.ceil(size / step) * step
