"""Where an engine that works on NumPy arrays keeps its frames."""

import contextlib
from collections.abc import Callable
from typing import Any

from relume.arrays import Array
from relume.frame.either import Picture, to_numpy


class Host:
    """The counterpart of `engines.torch.device.Device`, with nothing to wait for."""

    def working(self, subject: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def upload(self, picture: Picture) -> Array:
        return to_numpy(picture)

    def download(self, picture: Array) -> Callable[[], Array]:
        return lambda: picture

    def hand_over(self, picture: Array, to: Any) -> Picture:
        import torch

        return torch.from_numpy(picture).to(to)
