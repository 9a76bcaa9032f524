"""The renderer's parameters in the form that trains best, their first values, and export."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from relume.arrays import Array
from relume.backends.passes import COLOUR, HISTORY, NOISE, ONE, STRUCTURE, TONE
from relume.backends.torch.renderer import BlockModule, Network, round_e4m3
from relume.errors import RelumeError
from relume.models.renderer.layout import INPUT_CHANNELS, Layout
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import FP8_MATRICES, Block, blocks_of

_POSITION_BIAS_GAIN = 10.0  # acts as a higher learning rate
_NEIGHBOURS = ((0, 0), (0, 1), (1, 0), (-1, 0), (0, -1))
_ENTRY, _EXIT = ("adapter", "up", "up_scale", "skip_scale"), ("down", "head")


class _RelativePositionBias(nn.Module):
    """Expands a 15x15 table of offsets to the 64x64 position bias, so that no spot is favoured."""

    index: Tensor

    def __init__(self) -> None:
        super().__init__()
        slot = torch.arange(64)
        y, x = slot // 32 * 4 + slot // 4 % 4, slot // 16 % 2 * 4 + slot % 4
        index = (y[None] - y[:, None] + 7) * 15 + x[None] - x[:, None] + 7
        self.register_buffer("index", index, persistent=False)

    def forward(self, table: Tensor) -> Tensor:
        return _POSITION_BIAS_GAIN * table[:, self.index]


class _ChangeOfBasis(nn.Module):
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


class _Delta(nn.Module):
    """Learns a change to an inherited tensor, which the training form may be unable to hold."""

    base: Tensor

    def __init__(self, base: Tensor) -> None:
        super().__init__()
        self.register_buffer("base", base)

    def forward(self, change: Tensor) -> Tensor:
        return self.base + change


class _FakeQuantise(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return round_e4m3(weight)


def _hadamard(patch: int) -> Tensor:
    """A patch's mean, then its differences. Learned per pixel, the mean would drown them."""
    step = torch.tensor([[1.0, 1], [1, -1]])
    return torch.kron(step, step) if patch == 2 else torch.ones(1, 1)


def _patch_embedding_basis(patch: int) -> Tensor:
    """Gives every input a useful size.

    Colour inputs are tiny, differences within a patch are tinier, and the history matters only
    where it differs from the colour.
    """

    def gains(colour: float, history: float, controls: float) -> Tensor:
        matrix = torch.zeros(INPUT_CHANNELS, INPUT_CHANNELS)
        matrix[NOISE, NOISE] = 0.02 * controls * torch.eye(3)
        matrix[COLOUR, COLOUR] = colour * torch.eye(3)
        matrix[HISTORY, HISTORY] = history * torch.eye(3)
        matrix[COLOUR, HISTORY] = -history * torch.eye(3)
        for channel in (ONE, TONE, STRUCTURE):
            matrix[channel, channel] = controls
        return matrix

    parts = [gains(48, 48, 1), *[gains(192, 48, 0)] * (patch**2 - 1)]
    differences = torch.kron(_hadamard(patch) / patch, torch.eye(INPUT_CHANNELS))
    return differences @ torch.block_diag(*parts)


def _head_basis(patch: int) -> Tensor:
    rows = _hadamard(patch)
    rows[1:] *= 0.3
    return torch.kron(rows, torch.diag(torch.tensor([0.3, 0.3, 0.3, 2.0])))


def _initial_position_bias(step: BlockModule) -> Tensor:
    """Each head starts by looking at one neighbour, or at a patch around the token."""
    offsets = torch.cartesian_prod(torch.arange(-7.0, 8), torch.arange(-7.0, 8))
    block, tables = step.block, []
    for head in range(block.heads):
        turn = (block.index * 2 + head) % len(_NEIGHBOURS)
        if block.heads == 1:  # after a stage's first block, across on the way down and then down
            turn = 0 if block.entry != "none" else 1 + (block.exit == "head")
        distance = (offsets - torch.tensor(_NEIGHBOURS[turn])).norm(dim=1)
        tables.append((3 - distance * (2.2 if turn else 1.4)).clamp(min=-4.5))
    return torch.stack(tables) / _POSITION_BIAS_GAIN


def _initialise(step: BlockModule, *, identity: bool) -> None:
    """With `identity`, the block starts out handing its input on."""
    gains = {"w2": 0.2, "projection": 0.4, "up": 0.5, "head": 0.0}
    if identity:
        gains |= {"projection": 0.0, "w2" if step.block.ffn == "dense" else "w3": 0.0}
    for name, parameter in step.named_parameters():
        if name in FP8_MATRICES or name in ("adapter", "head"):
            parameter.normal_().mul_(gains.get(name, 1.0) * parameter.shape[-2] ** -0.5)
        elif name == "head_scale":
            parameter.fill_(1.5 if step.block.kind == "window" else 0.4)
        else:
            parameter.fill_(1.0 if identity else 0.95)
    if step.block.kind == "window":
        step.prior = nn.Parameter(_initial_position_bias(step))


def _parametrization(step: BlockModule, name: str) -> nn.Module | None:
    if name == "adapter":
        return _ChangeOfBasis(_patch_embedding_basis(step.block.patch), torch.eye(step.block.width))
    if name == "head":
        return _ChangeOfBasis(torch.eye(step.block.width), _head_basis(step.block.patch))
    return _RelativePositionBias() if name == "prior" else None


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
        _initialise(step, identity=start is not None)
        for name in step.block.shapes():
            form, value = _parametrization(step, name), inherited.get(step.block.key(name))
            forms = [form] if form else []
            if fp8 and name in FP8_MATRICES:
                forms.append(_FakeQuantise())
            if value is not None and form:
                getattr(step, name).zero_()
                forms.append(_Delta(torch.tensor(value)))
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
            # The patch embedding's large weights nearly cancel, so it keeps all its bits.
            kind = torch.float16 if parameter in FP8_MATRICES | {"prior"} else torch.float32
            tensors[step.block.key(parameter)] = tensor.to(kind, copy=True).numpy()
    return tensors


def _outline(layout: Layout) -> Layout:
    levels = tuple(replace(level, depth=1) for level in layout.levels)
    return replace(layout, levels=levels, core=replace(layout.core, depth=1), field="nvidia")


def _stages(layout: Layout) -> list[list[Block]]:
    """Runs of blocks of one kind and level."""
    stages: list[list[Block]] = []
    for block in blocks_of(layout):
        if not stages or (stages[-1][0].kind, stages[-1][0].level) != (block.kind, block.level):
            stages.append([])
        stages[-1].append(block)
    return stages


def inherit(model: RendererModel, layout: Layout) -> dict[str, Array]:
    """The parameters of `layout` that `model` supplies. A deeper stage's last blocks get none."""
    if _outline(model.layout) != _outline(layout):
        raise RelumeError(
            f"{model.name} has other widths or levels than the recipe's layout. Leave the layout "
            "out, as --recipe tune does, or change only its depths."
        )
    tensors = {}
    for olds, news in zip(_stages(model.layout), _stages(layout), strict=True):
        weights = [model.block_weights(block, "float") for block in olds]
        for position, block in enumerate(news):
            for name in block.shapes():
                source = 0 if name in _ENTRY else len(olds) - 1 if name in _EXIT else position
                if source < len(olds):
                    tensors[block.key(name)] = weights[source][name]
    return tensors
