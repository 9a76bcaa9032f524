"""The fixed numbers of the network's arithmetic."""

from typing import NamedTuple

KAPPA = 229 / 512
LEAST_SQUARED_LENGTH = 65 * 2**-20
GLOBAL_QUERY_GAIN = 5.65625  # the root of 32, in half precision


class Exponential(NamedTuple):
    """A score's weight is 2 ** (clamp(slope * score + offset, low, high) / steps - 15)."""

    slope: float
    offset: int
    low: int
    high: int
    steps: int


WINDOW_EXP = Exponential(46, 308, 32, 583, 32)
GLOBAL_EXP = Exponential(91.6875, 726, 450, 1001, 64)
