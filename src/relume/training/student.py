"""The network with what only training needs: probes of its insides, and a watch on overflow."""

import torch
from torch import Tensor, nn

from relume.engines.torch.functions import round_e4m3
from relume.engines.torch.network import Network

_SAFE = 256.0  # E4M3 ends at 448


class Student(nn.Module):
    def __init__(self, network: Network, *, fp8: bool, probes: int = 1) -> None:
        super().__init__()
        self.network, self._overflows = network, list[Tensor]()
        last = {s.block.level: s.block for s in network.steps if s.block.kind == "window"}
        levels = list(last)[1 : 1 + probes] or [0]
        self._probed = {last[level]: f"probe{i or ''}" for i, level in enumerate(levels)}
        self.probes = nn.ModuleDict({n: nn.Linear(b.width, 4) for b, n in self._probed.items()})
        for probe in self.probes.values():
            nn.init.zeros_(probe.get_parameter("weight"))
        for step in network.steps if fp8 else ():
            step.r8 = self._round

    def _round(self, x: Tensor) -> Tensor:
        self._overflows.append((x.float().abs() / _SAFE - 1).relu().square().mean())
        return round_e4m3(x)

    def forward(self, lanes: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """The head, guesses at normals and occlusion, and the penalty for leaving FP8's range."""
        self._overflows = [lanes.new_zeros(())]
        guesses = []
        for block, output, handed_on in self.network.walk(lanes):
            if name := self._probed.get(block):
                height, width = (side // (block.patch << block.level) for side in lanes.shape[1:3])
                guesses.append(self.probes[name](output[:, :height, :width]).float())
            head = handed_on
        return head, guesses, torch.stack(self._overflows).sum()
