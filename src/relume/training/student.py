"""The network with what only training needs: a probe of its insides, and a watch on overflow."""

import torch
from torch import Tensor, nn

from relume.backends.torch.renderer import Network, round_e4m3

_SAFE = 256.0  # E4M3 ends at 448


class Student(nn.Module):
    def __init__(self, network: Network, *, fp8: bool) -> None:
        super().__init__()
        self.network, self._overflows = network, list[Tensor]()
        blocks = [step.block for step in network.steps]
        second = min(1, max(block.level for block in blocks if block.kind == "window"))
        self._probed = [block for block in blocks if block.level == second][-1]
        self.probe = nn.Linear(self._probed.width, 4)
        nn.init.zeros_(self.probe.weight)
        for step in network.steps if fp8 else ():
            step.r8 = self._round

    def _round(self, x: Tensor) -> Tensor:
        self._overflows.append((x.float().abs() / _SAFE - 1).relu().square().mean())
        return round_e4m3(x)

    def forward(self, lanes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The head, a guess at normals and occlusion, and the penalty for leaving FP8's range."""
        self._overflows = [lanes.new_zeros(())]
        for block, output, handed_on in self.network.walk(lanes):
            if block is self._probed:
                height, width = (side // (block.patch << block.level) for side in lanes.shape[1:3])
                guess = self.probe(output[:, :height, :width]).float()
            head = handed_on
        return head, guess, torch.stack(self._overflows).sum()
