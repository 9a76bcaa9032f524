"""The renderer's network in plain PyTorch: the reference for every other back end."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relume.geometry import round_up
from relume.models.base import Precision
from relume.models.renderer.layout import (
    GLOBAL_EXP,
    GLOBAL_QUERY_GAIN,
    HEAD_WIDTH,
    KAPPA,
    LEAST_SQUARED_LENGTH,
    WINDOW_EXP,
    Exponential,
    Layout,
)
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import SHIFTS, WINDOW, Block, blocks_of

# The network's arithmetic, free of parameters.
#
# Letters in shapes: B images of H x W tokens with C channels; N windows; A heads of D = 32.

Rounding = Callable[[Tensor], Tensor]


def unrounded(x: Tensor) -> Tensor:
    return x


def nearest_e4m3(x: Tensor) -> Tensor:
    """For -448..448 without the type: adding 1.5 * 2**20 times x's power of two rounds the rest."""
    exponent = (x.float().view(torch.int32) & 0x7F800000).clamp(min=0x3C800000)  # from 2**-6 up
    big = (exponent + 0x0A400000).view(torch.float32)
    return ((x + big) - big).to(x.dtype)


def round_e4m3(x: Tensor) -> Tensor:
    """The nearest E4M3 value, saturating. Gradients pass straight through the rounding."""
    x = x.clamp(-448, 448)
    value = x.detach()  # Apple's GPUs have no FP8 types
    rounded = nearest_e4m3(value) if x.is_mps else value.to(torch.float8_e4m3fn).to(x.dtype)
    return rounded + (x - value)


def cubic(v: Tensor) -> Tensor:
    """The activation: zero below -4, and about 1.8 times SiLU."""
    t = v.clamp(-4, 4)
    return v * (t * (KAPPA - KAPPA / 8 * t.abs()) + 2 * KAPPA)


def bounded_exp(score: Tensor, by: Exponential) -> Tensor:
    return torch.exp2((by.slope * score + by.offset).clamp(by.low, by.high) / by.steps - 15)


def split_heads(qkv: Tensor, scale: Tensor, r8: Rounding) -> tuple[Tensor, Tensor, Tensor]:
    """From [N, T, 3C] to queries of length `scale`, keys of length 1 and values: [N, A, T, D]."""

    def normalise(w: Tensor) -> Tensor:
        return w * w.square().sum(-1, keepdim=True).clamp(min=LEAST_SQUARED_LENGTH).rsqrt()

    q, k, v = qkv.float().unflatten(-1, (-1, 3, HEAD_WIDTH)).permute(3, 0, 2, 1, 4)
    return r8(normalise(q) * scale[:, None, None]), r8(normalise(k)), r8(v)


def window_attention(
    qkv: Tensor, scale: Tensor, position_bias: Tensor, phase: int, r8: Rounding
) -> Tensor:
    """[B, H, W, 3C] to [B, H, W, C]. Positions outside the grid are zero tokens, not masked."""
    (dx, dy), (batch, height, width, _) = SHIFTS[phase], qkv.shape
    rows, columns = (round_up(side, WINDOW) // WINDOW for side in (height + dy, width + dx))
    qkv = F.pad(qkv, (0, 0, dx, columns * WINDOW - width - dx, dy, rows * WINDOW - height - dy))
    # A window's slots are numbered by 4x4 quadrant, then by rows within the quadrant.
    slots = qkv.reshape(batch, rows, 2, 4, columns, 2, 4, -1).permute(0, 1, 4, 2, 5, 3, 6, 7)
    q, k, v = split_heads(slots.reshape(batch * rows * columns, WINDOW**2, -1), scale, r8)
    weight = bounded_exp(q @ k.mT + position_bias, WINDOW_EXP)  # [N, A, 64, 64]
    out = r8(r8(weight / weight.sum(-1, keepdim=True)) @ v)  # [N, A, 64, D]
    out = out.transpose(1, 2).reshape(batch, rows, columns, 2, 2, 4, 4, -1)
    out = out.permute(0, 1, 3, 5, 2, 4, 6, 7).reshape(batch, rows * WINDOW, columns * WINDOW, -1)
    return out[:, dy : dy + height, dx : dx + width]


def global_attention(qkv: Tensor, scale: Tensor, r8: Rounding) -> Tensor:
    """[B, H, W, 3C] to [B, H, W, C]. The weights are rounded before they are normalised."""
    q, k, v = split_heads(qkv.flatten(1, 2), scale * GLOBAL_QUERY_GAIN, r8)
    parts = []
    for queries in q.split(1024, dim=2):  # so that memory does not grow with the square of the size
        weight = bounded_exp((queries @ k.mT).float(), GLOBAL_EXP)
        parts.append(r8(r8(weight) @ v / weight.sum(-1, keepdim=True)))
    return torch.cat(parts, 2).transpose(1, 2).reshape(*qkv.shape[:3], -1)


def pool(z: Tensor) -> Tensor:
    """Means of 2x2 tokens, with a margin of zeros up to a multiple of 4."""
    z = F.avg_pool2d(z.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
    return F.pad(z, (0, 0, 0, -z.shape[2] % 4, 0, -z.shape[1] % 4))


def upsample(t: Tensor, like: Tensor) -> Tensor:
    """Each token repeated 2x2 times, without the coarse level's margin."""
    t = t[:, : like.shape[1] // 2, : like.shape[2] // 2].permute(0, 3, 1, 2)
    return F.interpolate(t, scale_factor=2).permute(0, 2, 3, 1)


def to_patches(pixels: Tensor, patch: int) -> Tensor:
    return pixels.unflatten(2, (-1, patch)).unflatten(1, (-1, patch)).transpose(2, 3).flatten(3)


def from_patches(tokens: Tensor, patch: int) -> Tensor:
    return tokens.unflatten(3, (patch, patch, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _wide_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """The patch embedding and the head stay FP32: BF16 cannot hold an 8-bit image's detail."""
    with torch.autocast(x.device.type, enabled=False):
        return x.to(weight.dtype) @ weight


class BlockModule(nn.Module):
    """One block of the plan. It has those of the parameters below that `Block.shapes` lists."""

    adapter: Tensor  # the patch embedding
    up: Tensor
    up_scale: Tensor
    skip_scale: Tensor
    w0: Tensor
    w1: Tensor
    w2: Tensor
    w3: Tensor
    ffn_skip: Tensor
    qkv: Tensor
    head_scale: Tensor
    prior: Tensor  # the position bias
    projection: Tensor
    attention_skip: Tensor
    down: Tensor
    head: Tensor

    def __init__(self, block: Block, precision: Precision) -> None:
        super().__init__()
        self.block = block
        self.r8 = round_e4m3 if precision == "fp8" else unrounded
        for name, shape in block.shapes().items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def enter(self, z: Tensor, skip: Tensor | None) -> Tensor:
        if self.block.entry == "adapter":
            return _wide_matmul(to_patches(z, self.block.patch), self.adapter)
        if skip is None:
            return z
        coarse = z @ self.up if self.block.entry == "up" else z * self.up_scale
        return skip * self.skip_scale + upsample(coarse, skip)

    def ffn(self, x: Tensor) -> Tensor:
        r8 = self.r8
        if self.block.ffn == "dense":
            return r8(cubic(x @ self.w1)) @ self.w2
        if self.block.ffn == "expert":  # every expert reads all channels
            hidden = torch.einsum("...c,ech->...eh", x, self.w1)
        else:  # every branch reads its own 64
            groups = r8(x @ self.w0).unflatten(-1, (-1, 64))
            hidden = torch.einsum("...ec,ech->...eh", groups, self.w1)
        branches = torch.einsum("...eh,ehc->...ec", r8(cubic(hidden)), self.w2)
        return r8(branches).flatten(-2) @ self.w3

    def attend(self, y: Tensor) -> Tensor:
        qkv = y @ self.qkv
        if self.block.kind == "global":
            return global_attention(qkv, self.head_scale, self.r8)
        return window_attention(qkv, self.head_scale, self.prior, self.block.phase, self.r8)

    def transform(self, x_wide: Tensor) -> Tensor:
        """The FFN and then attention, each added to what it read."""
        wide, x = self.block.wide_residual, self.r8(x_wide)
        y_wide = self.ffn_skip * (x_wide if wide else x) + self.ffn(x)
        y = self.r8(y_wide)
        return self.attention_skip * (y_wide if wide else y) + self.attend(y) @ self.projection

    def leave(self, z_wide: Tensor, z: Tensor) -> Tensor:
        if self.block.exit == "none":
            return z
        if self.block.exit == "head":
            return from_patches(_wide_matmul(z_wide, self.head), self.block.patch)
        pooled = self.r8(pool(z_wide))
        return pooled if self.block.exit == "pool" else self.r8(pooled @ self.down)

    def forward(self, previous: Tensor, skip: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The block's output [B, H, W, C], and what its exit step hands to the next block."""
        x_wide = self.enter(previous, skip)
        z_wide = x_wide if self.block.kind == "bridge" else self.transform(x_wide)
        z = self.r8(z_wide)
        return z, self.leave(z_wide, z)


class Network(nn.Module):
    """Input channels [B, Fh, Fw, 16] to head values [B, Fh, Fw, 4]."""

    def __init__(
        self,
        layout: Layout,
        precision: Precision = "float",
        module: type[BlockModule] = BlockModule,
    ) -> None:
        super().__init__()
        self.steps = [module(block, precision) for block in blocks_of(layout)]
        self.blocks = nn.ModuleList(self.steps)

    @classmethod
    def from_model(cls, model: RendererModel, precision: Precision) -> "Network":
        network = cls(model.layout, precision)
        for step in network.steps:
            weights = model.block_weights(step.block, precision)
            step.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        return network

    def walk(self, net_input: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """Each block in turn, with its output and what it hands on."""
        x = net_input
        skips: dict[int, Tensor] = {}
        for step in self.steps:
            block = step.block
            z, x = step(x, None if block.skip is None else skips.pop(block.skip))
            if block.exit in ("pool", "down"):
                skips[block.index] = z
            yield block, z, x

    def forward(self, net_input: Tensor) -> Tensor:
        for _, _, handed_on in self.walk(net_input):
            head = handed_on
        return head
