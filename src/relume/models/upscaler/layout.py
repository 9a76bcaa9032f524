"""The upscaler's fixed numbers, its stages, and the names and shapes of its parameters.

Matrices are [inputs, outputs]. A joined 2x2 cell is ordered by row, column, then channel, and a
window's 16 slots by rows.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

from relume.errors import RelumeError

Shapes = dict[str, tuple[int, ...]]

# Inputs, per render pixel.
INPUTS = 20
COLOUR, HISTORY_A, HISTORY_C, HISTORY_B, HISTORY_JITTERED = (
    slice(i, i + 3) for i in range(0, 15, 3)
)
FEATURES = slice(15, 19)  # the last input is the change of motion
MIDDLE_GREY, LEAST_MEAN, MOST_LUMA, MOST_COLOUR = 0.23547, 0.005, 10000.0, 32752.0
RANGE_SLOPE, RANGE_GAIN, RANGE_FLOOR, RANGE_CEILING = 0.36, 100.0, 1e-4, 3.0
MOTION_SLOPE, MOTION_GAIN, MOTION_HEIGHT = 0.22357, 9.0451, 540.0

# The network.
PAD_MULTIPLE, WINDOW, SHIFT, HEAD_WIDTH = 32, 4, 2, 32
MERGE_LIMIT = 2 * math.pi
NORM_EPSILON = 2**-13
SCORE_LIMIT, SCORE_CAP = 32.37, 7.623
ACT_SLOPE, ACT_CURVE = 0.41217, 0.08108

# The head's values, per render pixel. The last two exist only with the residual.
HEAD_VALUES = 17
GATE_NEW, GATE_KEEP, GATE_SHOW = 0, 1, 10
FEATURE_VALUES, FEATURE_GATES, CANDIDATES = slice(2, 6), slice(6, 10), slice(11, 14)
WIDTHS, SKEW = slice(14, 16), 16
GATE_DETAIL, CODES = 17, slice(18, 27)

# Filter, history and output.
MOST_INVERSE_WIDTH, SKEW_GAIN, ALPHA_GAIN = 8.0, 0.078633, 2.75301
LEAST_SECOND_WEIGHT = 1 / 255
MOST_SHOWN = 2.45
REDUCTION = (-0.041348, 0.087289, 0.620214, 0.372129, -0.038285)

# The residual is ours: a perceptron draws each render pixel as 3x3 finer ones. It reads the colour
# of 20 neighbours less the pixel's own, colour less HISTORY_C at 3x3 pixels, and the head's codes.
# Offsets are (dy, dx).
DETAIL_NEIGHBOURS = tuple(
    (dy, dx) for dy in range(-2, 3) for dx in range(-2, 3) if 0 < abs(dy) + abs(dx) < 4
)
AROUND = tuple((dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1))
DETAIL_INPUTS, DETAIL_WIDTH, DETAIL_SCALE = 96, 64, 3

_MOST_WIDTH, _MOST_HEADS, _MOST_DEPTH = 256, 8, 32


@dataclass(frozen=True)
class Block:
    name: str
    width: int
    heads: int
    shifted: bool

    def shifts(self, odd: bool) -> tuple[int, int]:
        """Vertical and horizontal, in tokens."""
        return SHIFT if self.shifted else 0, SHIFT if self.shifted != odd else 0

    def shapes(self, table_mixer: bool) -> Shapes:
        width, inner = self.width, self.heads * HEAD_WIDTH
        mixer: Shapes = {
            "gain": (width,),
            "value": (width, inner),
            "table": (self.heads, WINDOW**2, WINDOW**2),
            "out.weight": (inner, width),
            "out.bias": (width,),
        }
        shapes = _inside("attention", mixer | {"query": (width, inner)})
        if table_mixer:
            shapes |= _inside("mixer", mixer)
        shapes |= {"mlp.gain": (width,)}
        shapes |= _linear("mlp.up", width, 4 * width) | _linear("mlp.down", 4 * width, width)
        return _inside(self.name, shapes)


def _inside(name: str, shapes: Shapes) -> Shapes:
    return {f"{name}.{key}": shape for key, shape in shapes.items()}


def _linear(name: str, inputs: int, outputs: int) -> Shapes:
    return _inside(name, {"weight": (inputs, outputs), "bias": (outputs,)})


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise RelumeError(f"Invalid upscaler layout: {rule}.")


def _three(values: tuple[int, ...], allowed: range) -> bool:
    return len(values) == 3 and all(type(value) is int and value in allowed for value in values)


@dataclass(frozen=True)
class Layout:
    """The defaults are DLSS 4.5's preset M."""

    widths: tuple[int, ...] = (64, 96, 128)  # on the token grids of 1/2, 1/4 and 1/8
    heads: tuple[int, ...] = (2, 4, 4)
    depth: int = 6  # of the middle
    table_mixer: bool = False  # a learned table mixes each window's values, after each attention
    residual: bool = False

    def __post_init__(self) -> None:
        _require(
            _three(self.widths, range(HEAD_WIDTH, _MOST_WIDTH + 1, HEAD_WIDTH)),
            f"widths must be three multiples of {HEAD_WIDTH}, up to {_MOST_WIDTH}",
        )
        _require(
            _three(self.heads, range(1, _MOST_HEADS + 1)),
            f"heads must be three numbers from 1 to {_MOST_HEADS}",
        )
        _require(
            type(self.depth) is int and 1 <= self.depth <= _MOST_DEPTH,
            f"depth must be 1 to {_MOST_DEPTH}",
        )
        _require(
            type(self.table_mixer) is type(self.residual) is bool,
            "table_mixer and residual must be true or false",
        )

    @property
    def head_values(self) -> int:
        return CODES.stop if self.residual else HEAD_VALUES

    @property
    def blocks(self) -> tuple[Block, ...]:
        """In the order they run: two encoders, the middle, two decoders."""
        fine, medium, coarse = zip(self.widths, self.heads, strict=True)
        return (
            Block("encoder1", *fine, True),
            Block("encoder2", *medium, True),
            *(Block(f"middle{i}", *coarse, i % 2 == 0) for i in range(self.depth)),
            Block("decoder2", *medium, False),
            Block("decoder1", *fine, False),
        )

    def shapes(self) -> Shapes:
        fine, medium, coarse = self.widths
        shapes = _linear("embed", 4 * INPUTS, fine) | _linear("head", fine, 4 * self.head_values)
        shapes |= _linear("merge1", 4 * fine, medium) | _linear("expand1", medium, 4 * fine)
        shapes |= _linear("merge2", 4 * medium, coarse) | _linear("expand2", coarse, 4 * medium)
        for block in self.blocks:
            shapes |= block.shapes(self.table_mixer)
        if self.residual:
            drawn = 3 * DETAIL_SCALE**2
            shapes |= _linear("detail.first", DETAIL_INPUTS, DETAIL_WIDTH)
            shapes |= _linear("detail.second", DETAIL_WIDTH, DETAIL_WIDTH)
            shapes |= _linear("detail.out", DETAIL_WIDTH, drawn)
            shapes |= {"detail.direct": (DETAIL_INPUTS, drawn)}
        return shapes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Any) -> "Layout":
        try:
            return cls(**{**data, "widths": tuple(data["widths"]), "heads": tuple(data["heads"])})
        except (KeyError, TypeError) as error:
            raise RelumeError(
                f"Invalid upscaler layout: a key is missing or unknown ({error})."
            ) from error
