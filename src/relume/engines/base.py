"""What every engine offers, and what it is given."""

import abc
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError
from relume.network.geometry import Size
from relume.network.layout import LANES
from relume.network.plan import Plan, make_plan
from relume.weights.model import Model


@contextlib.contextmanager
def enough_memory(subject: str, cure: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RelumeError(
            f"There is not enough memory for {subject}. {cure}, or close other programs."
        ) from error


@dataclass(frozen=True)
class FrameInputs:
    """All that one frame's lanes are made from. Arrays are contiguous float32, of its size."""

    colour: Array  # [H, W, 3] in 0..1
    history: Array | None = None  # [H, W, 3], reprojected
    confidence: Array | None = None  # [H, W], in the history; None is full
    mask: Array | None = None  # [H, W, 3]; green scales tone, blue structure
    tone: float = 1.0
    structure: float = 1.0
    counter: int = 0  # seeds the noise
    style: int = 0
    auto_mask: bool = False  # whether the network is to find the characters by itself
    skin: float = -1.0  # their structure; negative or NaN means `structure`
    mask_blend: int = 0  # with both masks: 0 lets `mask` win; 1 mean, 2 least, 3 greatest

    @property
    def size(self) -> Size:
        return Size(self.colour.shape[1], self.colour.shape[0])


class Engine(abc.ABC):
    """Runs one model. `run`, `backend`, `device`, `precision` and `threads` are public."""

    backend: str
    device: str

    def __init__(self, model: Model, precision: str, threads: int) -> None:
        self.layout, self.precision, self.threads = model.layout, precision, threads

    def run(self, lanes: Array) -> Array:
        """From the lanes of a padded field, [Fh, Fw, 16], to its head, [Fh, Fw, 4] float32."""
        lanes = np.asarray(lanes)
        if lanes.ndim != 3 or lanes.shape[2] != LANES or lanes.dtype.kind != "f":
            raise RelumeError(
                f"Lanes must be floats of shape [height, width, {LANES}], not {lanes.dtype} of "
                f"shape {list(lanes.shape)}. To render a picture, use relume.Renderer."
            )
        plan = make_plan(self.layout, Size(lanes.shape[1], lanes.shape[0]))
        with enough_memory(f"a {plan.field} field", "Scale the frame down"):
            return self._run(plan, np.ascontiguousarray(lanes, np.float32))

    @abc.abstractmethod
    def _run(self, plan: Plan, lanes: Array) -> Array: ...
