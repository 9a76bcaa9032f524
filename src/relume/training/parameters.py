"""A fresh network in the form that trains best, and its export as a plain model."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from relume.engines.torch.network import BlockModule, Network
from relume.frame import lanes
from relume.network.layout import LANES, Layout
from relume.network.plan import FP8_MATRICES
from relume.weights.model import Model

_PRIOR_GAIN = 10.0  # acts as a higher learning rate
_NEIGHBOURS = ((0, 0), (0, 1), (1, 0), (-1, 0), (0, -1))


class _OffsetPrior(nn.Module):
    """Expands a 15x15 table of offsets to the 64x64 prior, so that no spot is favoured."""

    index: Tensor

    def __init__(self) -> None:
        super().__init__()
        slot = torch.arange(64)
        y, x = slot // 32 * 4 + slot // 4 % 4, slot // 16 % 2 * 4 + slot % 4
        index = (y[None] - y[:, None] + 7) * 15 + x[None] - x[:, None] + 7
        self.register_buffer("index", index, persistent=False)

    def forward(self, table: Tensor) -> Tensor:
        return _PRIOR_GAIN * table[:, self.index]


class _InBasis(nn.Module):
    """Learns a matrix as left @ weight @ right."""

    left: Tensor
    right: Tensor

    def __init__(self, left: Tensor, right: Tensor) -> None:
        super().__init__()
        self.register_buffer("left", left, persistent=False)
        self.register_buffer("right", right, persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return self.left @ weight @ self.right


def _hadamard(patch: int) -> Tensor:
    """A patch's mean, then its differences. Learned per pixel, the mean would drown them."""
    step = torch.tensor([[1.0, 1], [1, -1]])
    return torch.kron(step, step) if patch == 2 else torch.ones(1, 1)


def _adapter_basis(patch: int) -> Tensor:
    """Gives every input a useful size.

    Colour lanes are tiny, differences within a patch are tinier, and the history matters only
    where it differs from the colour.
    """

    def gains(colour: float, history: float, controls: float) -> Tensor:
        matrix = torch.zeros(LANES, LANES)
        matrix[lanes.NOISE, lanes.NOISE] = 0.02 * controls * torch.eye(3)
        matrix[lanes.COLOUR, lanes.COLOUR] = colour * torch.eye(3)
        matrix[lanes.HISTORY, lanes.HISTORY] = history * torch.eye(3)
        matrix[lanes.COLOUR, lanes.HISTORY] = -history * torch.eye(3)
        for lane in (lanes.ONE, lanes.TONE, lanes.STRUCTURE):
            matrix[lane, lane] = controls
        return matrix

    parts = [gains(48, 48, 1), *[gains(192, 48, 0)] * (patch**2 - 1)]
    return torch.kron(_hadamard(patch) / patch, torch.eye(LANES)) @ torch.block_diag(*parts)


def _head_basis(patch: int) -> Tensor:
    rows = _hadamard(patch)
    rows[1:] *= 0.3
    return torch.kron(rows, torch.diag(torch.tensor([0.3, 0.3, 0.3, 2.0])))


def _peaked_priors(step: BlockModule) -> Tensor:
    """Each head starts by looking at one neighbour, or at a patch around the token."""
    offsets = torch.cartesian_prod(torch.arange(-7.0, 8), torch.arange(-7.0, 8))
    tables = []
    for head in range(step.block.heads):
        turn = (step.block.index * 2 + head) % len(_NEIGHBOURS) if step.block.heads > 1 else 0
        distance = (offsets - torch.tensor(_NEIGHBOURS[turn])).norm(dim=1)
        tables.append((3 - distance * (2.2 if turn else 1.4)).clamp(min=-4.5))
    return torch.stack(tables) / _PRIOR_GAIN


@torch.no_grad()
def fresh_network(layout: Layout) -> Network:
    """Random weights with a zero head, so that the first output is the input."""
    network = Network(layout)
    gains = {"w2": 0.2, "projection": 0.4, "up": 0.5, "head": 0.0}
    for step in network.steps:
        for name, parameter in step.named_parameters():
            if name in FP8_MATRICES or name in ("adapter", "head"):
                parameter.normal_().mul_(gains.get(name, 1.0) * parameter.shape[-2] ** -0.5)
            else:
                parameter.fill_(
                    {"head_scale": 1.5 if step.block.kind == "window" else 0.4}.get(name, 0.95)
                )
        if step.block.kind == "window":
            step.prior = nn.Parameter(_peaked_priors(step))
            parametrize.register_parametrization(step, "prior", _OffsetPrior(), unsafe=True)
        if step.block.entry == "adapter":
            basis = _InBasis(_adapter_basis(layout.patch), torch.eye(step.block.width))
            parametrize.register_parametrization(step, "adapter", basis)
        if step.block.exit == "head":
            basis = _InBasis(torch.eye(step.block.width), _head_basis(layout.patch))
            parametrize.register_parametrization(step, "head", basis)
    return network


@torch.no_grad()
def export(network: Network, layout: Layout, name: str, blend_scale: float, credits: str) -> Model:
    tensors = {}
    for step in network.steps:
        for parameter in step.block.shapes():
            tensor = getattr(step, parameter).detach().cpu()
            # The adapter's large weights nearly cancel, so it keeps all its bits.
            kind = torch.float16 if parameter in FP8_MATRICES | {"prior"} else torch.float32
            tensors[step.block.key(parameter)] = tensor.to(kind, copy=True).numpy()
    return Model(name, "float", layout, tensors, blend_scale, credits)
