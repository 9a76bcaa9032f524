"""A network in the form that trains best, and its export as plain tensors."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from relume.arrays import Array
from relume.backends.passes import COLOUR, HISTORY, NOISE, ONE, STRUCTURE, TONE
from relume.backends.torch.renderer import BlockModule, Network, round_e4m3
from relume.models.renderer.layout import INPUT_CHANNELS, Layout
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import FP8_MATRICES
from relume.training.transplant import inherit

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


class _Plus(nn.Module):
    """Learns a change to an inherited tensor, which the training form may be unable to hold."""

    base: Tensor

    def __init__(self, base: Tensor) -> None:
        super().__init__()
        self.register_buffer("base", base)

    def forward(self, change: Tensor) -> Tensor:
        return self.base + change


class _Rounded(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return round_e4m3(weight)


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
        matrix = torch.zeros(INPUT_CHANNELS, INPUT_CHANNELS)
        matrix[NOISE, NOISE] = 0.02 * controls * torch.eye(3)
        matrix[COLOUR, COLOUR] = colour * torch.eye(3)
        matrix[HISTORY, HISTORY] = history * torch.eye(3)
        matrix[COLOUR, HISTORY] = -history * torch.eye(3)
        for lane in (ONE, TONE, STRUCTURE):
            matrix[lane, lane] = controls
        return matrix

    parts = [gains(48, 48, 1), *[gains(192, 48, 0)] * (patch**2 - 1)]
    return torch.kron(_hadamard(patch) / patch, torch.eye(INPUT_CHANNELS)) @ torch.block_diag(
        *parts
    )


def _head_basis(patch: int) -> Tensor:
    rows = _hadamard(patch)
    rows[1:] *= 0.3
    return torch.kron(rows, torch.diag(torch.tensor([0.3, 0.3, 0.3, 2.0])))


def _peaked_priors(step: BlockModule) -> Tensor:
    """Each head starts by looking at one neighbour, or at a patch around the token."""
    offsets = torch.cartesian_prod(torch.arange(-7.0, 8), torch.arange(-7.0, 8))
    block, tables = step.block, []
    for head in range(block.heads):
        turn = (block.index * 2 + head) % len(_NEIGHBOURS)
        if block.heads == 1:  # after a stage's first block, across on the way down and then down
            turn = 0 if block.entry != "none" else 1 + (block.exit == "head")
        distance = (offsets - torch.tensor(_NEIGHBOURS[turn])).norm(dim=1)
        tables.append((3 - distance * (2.2 if turn else 1.4)).clamp(min=-4.5))
    return torch.stack(tables) / _PRIOR_GAIN


def _randomise(step: BlockModule, *, idle: bool) -> None:
    """An `idle` block starts out handing its input on."""
    gains = {"w2": 0.2, "projection": 0.4, "up": 0.5, "head": 0.0}
    if idle:
        gains |= {"projection": 0.0, "w2" if step.block.ffn == "dense" else "w3": 0.0}
    for name, parameter in step.named_parameters():
        if name in FP8_MATRICES or name in ("adapter", "head"):
            parameter.normal_().mul_(gains.get(name, 1.0) * parameter.shape[-2] ** -0.5)
        elif name == "head_scale":
            parameter.fill_(1.5 if step.block.kind == "window" else 0.4)
        else:
            parameter.fill_(1.0 if idle else 0.95)
    if step.block.kind == "window":
        step.prior = nn.Parameter(_peaked_priors(step))


def _form(step: BlockModule, name: str) -> nn.Module | None:
    if name == "adapter":
        return _InBasis(_adapter_basis(step.block.patch), torch.eye(step.block.width))
    if name == "head":
        return _InBasis(torch.eye(step.block.width), _head_basis(step.block.patch))
    return _OffsetPrior() if name == "prior" else None


@torch.no_grad()
def trainable_network(
    layout: Layout,
    start: RendererModel | None,
    *,
    fp8: bool,
    module: type[BlockModule] = BlockModule,
) -> Network:
    """Its first output is that of `start`, or without one, the input."""
    network = Network(layout, module=module)
    inherited = inherit(start, layout) if start else {}
    for step in network.steps:
        _randomise(step, idle=start is not None)
        for name in step.block.shapes():
            form, value = _form(step, name), inherited.get(step.block.key(name))
            forms = [form] if form else []
            if fp8 and name in FP8_MATRICES:
                forms.append(_Rounded())
            if value is not None and form:
                getattr(step, name).zero_()
                forms.append(_Plus(torch.tensor(value)))
            elif value is not None:
                getattr(step, name).copy_(torch.tensor(value))
            for layer in forms:
                parametrize.register_parametrization(step, name, layer, unsafe=True)
    return network


@torch.no_grad()
def export(network: Network) -> dict[str, Array]:
    tensors = {}
    for step in network.steps:
        for parameter in step.block.shapes():
            tensor = getattr(step, parameter).detach().cpu()
            # The adapter's large weights nearly cancel, so it keeps all its bits.
            kind = torch.float16 if parameter in FP8_MATRICES | {"prior"} else torch.float32
            tensors[step.block.key(parameter)] = tensor.to(kind, copy=True).numpy()
    return tensors
