"""The settings that a user turns."""

import numbers
from dataclasses import dataclass

from relume.errors import RelumeError

_GREATEST = {"intensity": 2, "tone": 1, "structure": 1}


@dataclass(frozen=True, kw_only=True)
class Controls:
    """How much to change a picture.

    intensity, 0 to 2: scales the finished edit. 0 returns the input.
    tone, 0 to 1: broad light and shade.
    structure, 0 to 1: fine relief and detail.
    """

    intensity: float = 1.0
    tone: float = 1.0
    structure: float = 1.0

    def __post_init__(self) -> None:
        for name, greatest in _GREATEST.items():
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not 0 <= float(value) <= greatest:
                raise RelumeError(f"{name} is {value!r}. Give a number from 0 to {greatest}.")


def breaks_history(before: Controls, now: Controls) -> bool:
    """The history shows the old strengths, so changing one that the network sees drops it."""
    return max(abs(before.tone - now.tone), abs(before.structure - now.structure)) > 1e-5
