"""Dense blocks whose forward and backward passes are Triton kernels, for training on a GPU.

Activations and their gradients are FP16, so the loss must be scaled: see `LossScaler`.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from relume.backends.torch.renderer import BlockModule
from relume.backends.triton.check import hold, relative_error
from relume.backends.triton.engine import target_of
from relume.backends.triton.launch import Launch, Target, Tiles
from relume.backends.triton.tuning import compile_all
from relume.models.renderer.layout import HEAD_WIDTH, Layout
from relume.models.renderer.plan import SHIFTS, WINDOW, Block, blocks_of
from relume.training.fused import kernels

TOLERANCE = 0.02  # relative RMS error
_PROGRAMS = 512  # for kernels that loop over tokens: about four to each of an H100's processors

Job = tuple[Launch, Tiles]
Runner = Callable[[Launch, Tiles], object]
Shift = tuple[int, int]


@functools.cache
def _target(device: torch.device) -> Target:
    return target_of(device)


def _widest_ffn(target: Target) -> int:
    """A wider one does not fit in a program's registers or shared memory, and is left to cuBLAS."""
    return 256 if target.shared_bytes >= 160 * 1024 else 128


def _run(launch: Launch, tiles: Tiles) -> None:
    launch.run(tiles)


def _job(
    kernel: Any, grid: tuple[int, ...], *arguments: object, warps: int = 4, **constants: int
) -> Job:
    tiles = {"num_warps": warps, "num_stages": 2}
    return Launch(kernel, lambda _: grid, arguments, constants), tiles


def _count(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _parts(pieces: int, programs_each: int, width: int) -> int:
    """Among how many programs to share pieces of work. Wide ones leave large sums, so are fewer."""
    return max(1, min(pieces, _PROGRAMS // max(1, width // 64) // programs_each))


def _sums(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def _ffn_tiles(width: int) -> dict[str, int]:
    wide = next_power_of_2(width)
    tiles = {"TOKENS": 128, "warps": 8} if wide == 128 else {"TOKENS": 64, "warps": 4}
    return tiles | {"C": width, "WIDE": wide, "HIDDEN": 64 if wide <= 64 else 32}


def _ffn_forward(run: Runner, x: Tensor, w1: Tensor, w2: Tensor, skip: Tensor) -> Tensor:
    y, count, tiles = torch.empty_like(x), _count(x), _ffn_tiles(x.shape[-1])
    grid = (cdiv(count, tiles["TOKENS"]),)
    run(*_job(kernels.ffn_forward, grid, x, w1, w2, skip, y, count, **tiles))
    return y


def _ffn_backward(
    run: Runner, dy: Tensor, x: Tensor, w1: Tensor, w2: Tensor, skip: Tensor
) -> tuple[Tensor, ...]:
    count, width = _count(x), x.shape[-1]
    tiles = _ffn_tiles(width)
    dx, dskip = torch.empty_like(x), _sums(x, cdiv(count, tiles["TOKENS"]), width)
    arguments = x, dy, w1, w2, skip, dx, dskip, count
    run(*_job(kernels.ffn_backward, (len(dskip),), *arguments, **tiles))
    tiles |= {"TOKENS": 64, "warps": 4} if width <= 128 else {"TOKENS": 32, "warps": 8}
    tiles["HIDDEN"] = 64
    strips = 4 * width // tiles["HIDDEN"]
    sums = _sums(x, _parts(cdiv(count, tiles["TOKENS"]), strips, width), 2, 4 * width, width)
    grid = strips, len(sums)
    run(*_job(kernels.ffn_weight_gradients, grid, x, dy, w1, w2, sums, count, **tiles))
    inner, outer = sums.sum(0)
    return dx, inner.T, outer, dskip.sum(0)


def _residual_linear(
    run: Runner, x: Tensor, weight: Tensor, residual: Tensor, skip: Tensor, skipped: Tensor | None
) -> tuple[Tensor, Tensor]:
    """skip * residual + x @ weight.T. With `skipped`, also the parts of the skip's gradient."""
    count, (width, depth), tokens = _count(x), weight.shape, 128
    columns = min(128, next_power_of_2(width))
    output, dskip = torch.empty_like(residual), _sums(x, cdiv(count, tokens), width)
    arguments = x, weight, residual, skip, output, x if skipped is None else skipped, dskip, count
    sizes = {"K": depth, "C": width, "BACKWARD": skipped is not None}
    tiles = {"TOKENS": tokens, "COLUMNS": columns, "STEP": 32 if depth % 64 else 64}
    grid, warps = (len(dskip), cdiv(width, columns)), 8 if columns == 128 else 4
    run(*_job(kernels.residual_linear, grid, *arguments, warps=warps, **sizes, **tiles))
    return output, dskip


def _weight_gradient(run: Runner, x: Tensor, dy: Tensor) -> Tensor:
    count, k, n, tokens = _count(x), x.shape[-1], dy.shape[-1], 64
    rows, columns = (min(128, next_power_of_2(side)) for side in (k, n))
    across = cdiv(k, rows), cdiv(n, columns)
    sums = _sums(x, _parts(cdiv(count, tokens), across[0] * across[1], k), k, n)
    tiles = {"TOKENS": tokens, "ROWS": rows, "COLUMNS": columns, "warps": 8 if rows == 128 else 4}
    grid = (*across, len(sums))
    run(*_job(kernels.linear_weight_gradient, grid, x, dy, sums, count, K=k, N=n, **tiles))
    return sums.sum(0)


def _windows(y: Tensor, shift: Shift) -> tuple[int, ...]:
    """Their number, and what places them."""
    (batch, height, width, _), (dx, dy) = y.shape, shift
    return batch * cdiv(height + dy, WINDOW) * cdiv(width + dx, WINDOW), height, width, dx, dy


def _attention_forward(
    run: Runner, shift: Shift, y: Tensor, *parameters: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The output; and for the backward pass, the queries, keys and values and the heads' output."""
    to_qkv, projection, skip, scale, bias = parameters
    qkv, heads, windows = y @ to_qkv, torch.empty_like(y), _windows(y, shift)
    grid = len(scale), max(1, min(windows[0], 3 * _PROGRAMS // len(scale)))
    run(*_job(kernels.attention_forward, grid, qkv, scale, bias, heads, *windows, C=y.shape[-1]))
    return _residual_linear(run, heads, projection.T.contiguous(), y, skip, None)[0], qkv, heads


def _attention_backward(
    run: Runner,
    shift: Shift,
    dz: Tensor,
    qkv: Tensor,
    heads: Tensor,
    y: Tensor,
    *parameters: Tensor,
) -> tuple[Tensor, ...]:
    to_qkv, projection, skip, scale, bias = parameters
    dqkv, windows = torch.empty_like(qkv), _windows(y, shift)
    parts = _parts(windows[0], len(scale), HEAD_WIDTH)
    dscale, dbias = _sums(y, parts, *scale.shape), _sums(y, parts, *bias.shape)
    arguments = qkv, scale, bias, dz @ projection.T, dqkv, dscale, dbias, *windows
    run(*_job(kernels.attention_backward, (len(scale), parts), *arguments, C=y.shape[-1]))
    dy, dskip = _residual_linear(run, dqkv, to_qkv, dz, skip, y)
    matrices = _weight_gradient(run, y, dqkv), _weight_gradient(run, heads, dz)
    return dy, *matrices, dskip.sum(0), dscale.sum(0), dbias.sum(0)


def _operands(x: Tensor, inner: Tensor, outer: Tensor, *others: Tensor) -> list[Tensor]:
    """Matrices are narrowed here and not by the caller, so that their gradients stay FP32."""
    return [tensor.contiguous() for tensor in (x, inner.half(), outer.half(), *others)]


class _Ffn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: Tensor) -> Tensor:
        operands = _operands(*tensors)
        context.save_for_backward(*operands)
        return _ffn_forward(_run, *operands)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, ...]:
        return _ffn_backward(_run, dy.contiguous(), *context.saved_tensors)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shift: Shift, *tensors: Tensor) -> Tensor:
        operands, context.shift = _operands(*tensors), shift
        with torch.autocast(tensors[0].device.type, enabled=False):
            z, qkv, heads = _attention_forward(_run, shift, *operands)
        context.save_for_backward(qkv, heads, *operands)
        return z

    @staticmethod
    def backward(context: Any, dz: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        return None, *_attention_backward(_run, context.shift, dz.contiguous(), *saved)


_ffn: Callable[..., Tensor] = _Ffn.apply
_attention: Callable[..., Tensor] = _Attention.apply


class TritonBlock(BlockModule):
    """For precision `float`, under BF16's autocast, which takes the GEMMs between levels.

    Global attention has few tokens, and stays with PyTorch.
    """

    def transform(self, x_wide: Tensor) -> Tensor:
        if self.block.kind == "global":
            return super().transform(x_wide)
        if self.block.width <= _widest_ffn(_target(x_wide.device)):
            y = _ffn(x_wide.half(), self.w1, self.w2, self.ffn_skip)
        else:
            y = (self.ffn_skip * x_wide + self.ffn(x_wide)).half()
        attention = self.qkv, self.projection, self.attention_skip, self.head_scale, self.prior
        return _attention(SHIFTS[self.block.phase], y, *attention)


def launches(width: int, target: Target, device: torch.device) -> list[Job]:
    """Every launch of a block of that width, to be compiled and not run."""
    jobs: list[Job] = []

    def note(launch: Launch, tiles: Tiles) -> None:
        jobs.append((launch, tiles))

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, device=device)

    x, skip, heads = zeros(1, WINDOW, WINDOW, width).half(), zeros(width), width // HEAD_WIDTH
    if width <= _widest_ffn(target):
        ffn = _operands(x, zeros(width, 4 * width), zeros(4 * width, width), skip)
        _ffn_backward(note, _ffn_forward(note, *ffn), *ffn)
    others = skip, zeros(heads), zeros(heads, WINDOW**2, WINDOW**2)
    attention = _operands(x, zeros(width, 3 * width), zeros(width, width), *others)
    z, qkv, attended = _attention_forward(note, SHIFTS[0], *attention)
    _attention_backward(note, SHIFTS[0], z, qkv, attended, *attention)
    return jobs


def _trial_weights(block: Block, random: torch.Generator) -> dict[str, Tensor]:
    """Some scores lie far beyond their bounds, and none so near that rounding takes it across."""
    weights = {}
    for name, shape in block.shapes().items():
        draw = torch.rand(shape, generator=random)
        if name == "prior":
            weights[name] = (5 * draw - 2.5) + 15 * (draw > 0.995) - 15 * (draw < 0.05)
        elif name == "head_scale":
            weights[name] = 1 + 2 * draw
        else:
            weights[name] = (2 * draw - 1) * (3 / shape[0] if len(shape) == 2 else 2) ** 0.5
    return weights


def errors(
    block: Block, shape: tuple[int, int, int], device: torch.device
) -> Iterator[tuple[str, float]]:
    """Against the plain module in FP32, on [B, H, W] tokens: the output, and every gradient."""
    random, block = torch.Generator().manual_seed(0), replace(block, entry="none", exit="none")
    weights = _trial_weights(block, random)
    x, dz = torch.randn(2, *shape, block.width, generator=random).half().float().to(device)
    found = []
    for kind in (TritonBlock, BlockModule):
        module, given = kind(block, "float"), x.clone().requires_grad_()
        module.load_state_dict(weights)
        z = module.to(device).transform(given).float()
        found.append([z.detach(), *torch.autograd.grad(z, [given, *module.parameters()], dz)])
    names = ["output", *(f"gradient of {name}" for name in ("x", *weights))]
    for name, got, want in zip(names, *found, strict=True):
        yield name, relative_error(got, want)


def checked_blocks(layout: Layout) -> list[Block]:
    """One of each width, with shifted windows."""
    blocks = {block.width: block for block in blocks_of(layout) if block.kind == "window"}
    return [replace(block, phase=1) for block in blocks.values()]


def check(layout: Layout, device: torch.device) -> None:
    """Compile the layout's kernels, and raise an error unless they agree with the plain module."""
    blocks, device = checked_blocks(layout), torch.empty(0, device=device).device  # with its index
    # On a GPU, there are tokens enough for the programs to go round their loops.
    shape = (3, 108, 116) if device.type == "cuda" else (1, 12, 20)
    if device.type == "cuda":
        jobs = [job for block in blocks for job in launches(block.width, _target(device), device)]
        compile_all(jobs, torch.get_num_threads())
    for block in blocks:
        for name, error in errors(block, shape, device):
            hold(f"At width {block.width}, the {name}", error, TOLERANCE)
