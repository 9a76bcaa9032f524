"""A run's losses and pictures, for TensorBoard."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from relume.errors import RelumeError, is_installed

_PICTURES_EVERY = 200  # steps


class Logs:
    def __init__(self, folder: Path | None, first: int) -> None:
        """No `folder`, no logs. What an earlier run logged from step `first` on is hidden."""
        self._writer = None
        if folder and not is_installed("tensorboard"):
            logging.getLogger("relume").warning("There will be no logs: pip install tensorboard.")
        elif folder:
            from torch.utils.tensorboard import SummaryWriter

            try:
                self._writer = SummaryWriter(str(folder), purge_step=first)
            except OSError as error:
                raise RelumeError(
                    f"Cannot write logs to {folder}: {error.strerror}. Choose another output."
                ) from error

    def add(self, step: int, terms: dict[str, Tensor], colour: Tensor, past: Tensor) -> None:
        if not self._writer:
            return
        for name, term in terms.items():
            self._writer.add_scalar(f"loss/{name}", term.item(), step)
        if step % _PICTURES_EVERY == 0:
            rows = (
                torch.cat([colour, past[..., :3], past[..., 3:]], 2)[:4].flatten(0, 1).clamp(0, 1)
            )
            self._writer.add_image("input, output, target", rows, step, dataformats="HWC")

    def close(self) -> None:
        if self._writer:
            self._writer.close()
