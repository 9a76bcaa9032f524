"""The renderer's fixed numbers, and layouts: how wide and deep each level of the U-Net is."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from relume.errors import RelumeError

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


Ffn = Literal["dense", "expert", "split"]

INPUT_CHANNELS = 16  # inputs per pixel
HEAD_VALUES = 4  # outputs per pixel
HEAD_WIDTH = 32  # channels per attention head
_MAX_WIDTH, _MAX_DEPTH, _MAX_LEVELS = 4096, 64, 8


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise RelumeError(f"Invalid layout: {rule}.")


def _within(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


@dataclass(frozen=True)
class Level:
    width: int
    depth: int  # blocks on each side of the U; in the bottleneck, in all
    ffn: Ffn = "dense"

    def __post_init__(self) -> None:
        _require(self.ffn in ("dense", "expert", "split"), f"unknown FFN {self.ffn!r}")
        step = 64 if self.ffn == "split" else HEAD_WIDTH
        _require(
            _within(self.width, step, _MAX_WIDTH) and self.width % step == 0,
            f"width {self.width!r} must be a multiple of {step}, up to {_MAX_WIDTH}",
        )
        _require(_within(self.depth, 1, _MAX_DEPTH), f"depth must be 1 to {_MAX_DEPTH}")


@dataclass(frozen=True)
class Layout:
    levels: tuple[Level, ...]  # the window levels, finest first; each halves the grid
    core: Level  # the bottleneck
    patch: int = 1  # a token of the finest level covers patch x patch pixels
    plain_stem: bool = False  # the two finest levels are joined without matrices
    field: int | Literal["nvidia"] = 32  # pad each side to a multiple of this, or by NVIDIA's rule

    def __post_init__(self) -> None:
        _require(1 <= len(self.levels) <= _MAX_LEVELS, f"there must be 1 to {_MAX_LEVELS} levels")
        _require(_within(self.patch, 1, 2), f"patch must be 1 or 2, not {self.patch!r}")
        _require(type(self.plain_stem) is bool, "plain_stem must be true or false")
        _require(
            not self.plain_stem
            or (len(self.levels) > 1 and len({v.width for v in self.levels[:2]}) == 1),
            "a plain stem needs two finest levels of equal width",
        )
        _require(
            self.field == "nvidia" or (_within(self.field, 4, 1024) and not self.field % self.quad),
            f'field must be "nvidia" or a multiple of {self.quad} up to 1024, not {self.field!r}',
        )

    @property
    def quad(self) -> int:
        """Pixels along four tokens. Windows shift by this, so a padded size is a multiple of it."""
        return 4 * self.patch

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: Any) -> "Layout":
        try:
            levels = tuple(Level(**level) for level in data["levels"])
            return cls(**{**data, "levels": levels, "core": Level(**data["core"])})
        except (KeyError, TypeError) as error:
            raise RelumeError(f"Invalid layout: a key is missing or unknown ({error}).") from error


def _nvidia(*depths: int) -> Layout:
    kinds: tuple[Ffn, ...] = ("dense", "expert", "expert", "expert", "split")
    levels = [Level(32 << i, depth, kinds[i]) for i, depth in enumerate(depths)]
    return Layout((Level(32, 1), *levels), Level(1024, 8), plain_stem=True, field="nvidia")


NVIDIA_71 = _nvidia(4, 4, 6, 8, 8)
NVIDIA_31 = _nvidia(2, 2, 2, 2, 2)
