"""The network as PyTorch modules. `r8` marks every place where fp8 precision rounds to E4M3."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from relume.engines.torch import functions as fn
from relume.network.layout import Layout
from relume.network.plan import Block, blocks_of
from relume.weights.model import Model, Precision


def _wide_product(x: Tensor, weight: Tensor) -> Tensor:
    """The adapter and the head keep full precision: BF16 cannot hold an 8-bit picture's detail."""
    with torch.autocast(x.device.type, enabled=False):
        return x.to(weight.dtype) @ weight


class BlockModule(nn.Module):
    """One block of the plan. It has those of the parameters below that `Block.shapes` lists."""

    adapter: Tensor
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
    prior: Tensor
    projection: Tensor
    attention_skip: Tensor
    down: Tensor
    head: Tensor

    def __init__(self, block: Block, precision: Precision) -> None:
        super().__init__()
        self.block = block
        self.r8 = fn.round_e4m3 if precision == "fp8" else fn.unrounded
        for name, shape in block.shapes().items():
            self.register_parameter(name, nn.Parameter(torch.zeros(shape)))

    def enter(self, z: Tensor, skip: Tensor | None) -> Tensor:
        if self.block.entry == "adapter":
            return _wide_product(fn.to_patches(z, self.block.patch), self.adapter)
        if skip is None:
            return z
        coarse = z @ self.up if self.block.entry == "up" else z * self.up_scale
        return skip * self.skip_scale + fn.upsample(coarse, skip)

    def ffn(self, x: Tensor) -> Tensor:
        r8 = self.r8
        if self.block.ffn == "dense":
            return r8(fn.cubic(x @ self.w1)) @ self.w2
        if self.block.ffn == "expert":  # every expert reads all channels
            hidden = torch.einsum("...c,ech->...eh", x, self.w1)
        else:  # every branch reads its own 64
            groups = r8(x @ self.w0).unflatten(-1, (-1, 64))
            hidden = torch.einsum("...ec,ech->...eh", groups, self.w1)
        branches = torch.einsum("...eh,ehc->...ec", r8(fn.cubic(hidden)), self.w2)
        return r8(branches).flatten(-2) @ self.w3

    def attend(self, y: Tensor) -> Tensor:
        qkv = y @ self.qkv
        if self.block.kind == "global":
            return fn.global_attention(qkv, self.head_scale, self.r8)
        return fn.window_attention(qkv, self.head_scale, self.prior, self.block.phase, self.r8)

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
            return fn.from_patches(_wide_product(z_wide, self.head), self.block.patch)
        pooled = self.r8(fn.pool(z_wide))
        return pooled if self.block.exit == "pool" else self.r8(pooled @ self.down)

    def forward(self, previous: Tensor, skip: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The block's output [B, H, W, C], and what its exit step hands to the next block."""
        x_wide = self.enter(previous, skip)
        z_wide = x_wide if self.block.kind == "bridge" else self.transform(x_wide)
        z = self.r8(z_wide)
        return z, self.leave(z_wide, z)


class Network(nn.Module):
    """Lanes [B, Fh, Fw, 16] to head values [B, Fh, Fw, 4]."""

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
    def from_model(cls, model: Model, precision: Precision) -> "Network":
        network = cls(model.layout, precision)
        for step in network.steps:
            weights = model.block_weights(step.block, precision)
            step.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        return network

    def walk(self, lanes: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
        """Each block in turn, with its output and what it hands on."""
        x = lanes
        skips: dict[int, Tensor] = {}
        for step in self.steps:
            block = step.block
            z, x = step(x, None if block.skip is None else skips.pop(block.skip))
            if block.exit in ("pool", "down"):
                skips[block.index] = z
            yield block, z, x

    def forward(self, lanes: Tensor) -> Tensor:
        for _, _, handed_on in self.walk(lanes):
            head = handed_on
        return head
