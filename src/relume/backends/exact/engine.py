"""The renderer with the original's own arithmetic."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from relume.arrays import Array
from relume.backends.base import CpuContext, Engine
from relume.backends.cpu.runtime import instruction_set
from relume.backends.exact import arithmetic as fn
from relume.backends.exact.arithmetic import TensorCore, r8, widen
from relume.backends.exact.passes import ExactPasses
from relume.errors import RelumeError
from relume.geometry import Size, round_up
from relume.models import e4m3
from relume.models.renderer.layout import GLOBAL_QUERY_GAIN, HEAD_WIDTH
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import FP8_MATRICES, SHIFTS, WINDOW, Block, Plan, blocks_of

# Sharing out rows among threads, in pieces whose intermediate values stay small.

_PIECE = 1 << 17  # input values


class RowPool(ThreadPoolExecutor):
    """NumPy and the GEMM both release the GIL."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.threads = threads

    def by_row(self, step: Callable[..., Array], *arrays: Array, row_values: int = 0) -> Array:
        """`step(*arrays)`, where no row of the result depends on another row of the arrays."""
        count = len(arrays[0])
        rows = max(1, min(_PIECE // max(arrays[0][0].size, row_values), -(-count // self.threads)))

        def piece(first: int) -> Array:
            with np.errstate(over="ignore", invalid="ignore"):  # halves overflow by design
                return step(*(array[first : first + rows] for array in arrays))

        firsts = range(0, count, rows)
        result = np.empty(0)
        for first, part in zip(firsts, self.map(piece, firsts), strict=True):
            if not first:
                result = np.empty((count, *part.shape[1:]), part.dtype)
            result[first : first + rows] = part
        return result

    def by_token(self, step: Callable[..., Array], *grids: Array) -> Array:
        """The same for grids [H, W, C], whose tokens `step` gets as rows."""
        result = self.by_row(step, *(grid.reshape(-1, grid.shape[2]) for grid in grids))
        return result.reshape(*grids[0].shape[:2], *result.shape[1:])


# One block of the plan. Names that end in `_wide` are halves; other tokens are E4M3 codes.
#
# Letters in shapes: H x W or T tokens with C channels; N windows; A heads of D = 32.

_SLOTS = WINDOW**2


def _parameter(model: RendererModel, block: Block, name: str) -> Array:
    tensor = model.tensors[block.key(name)]
    if name in FP8_MATRICES:
        return tensor if tensor.dtype == np.uint8 else r8(e4m3.nearest(tensor).astype(np.float16))
    return widen(tensor) if tensor.dtype == np.uint8 else tensor.astype(np.float16)


def _upsampled(coarse: Array, like: Array) -> Array:
    return coarse[: like.shape[0] // 2, : like.shape[1] // 2].repeat(2, 0).repeat(2, 1)


class ExactBlock:
    def __init__(self, model: RendererModel, block: Block, gemm: TensorCore) -> None:
        self.block, self.gemm = block, gemm
        self.weights = {name: _parameter(model, block, name) for name in block.shapes()}

    def _times(self, name: str, x: Array, start: Array | None = None) -> Array:
        """The GEMM with a matrix. The original splits the longest sums of the bottleneck."""
        split = self.block.kind != "window" and self.weights[name].ndim == 2
        parts = {"w2": 4, "qkv": 2, "projection": 4, "up": 4}.get(name, 1) if split else 1
        return self.gemm(x, self.weights[name], start, parts)

    def _skip(self, name: str, wide: Array) -> Array:
        return self.weights[name] * (wide if self.block.wide_residual else widen(r8(wide)))

    def _enter(self, pool: RowPool, previous: Array, skip: Array | None) -> Array:
        entry, patch, weights = self.block.entry, self.block.patch, self.weights
        if entry == "adapter":
            rows, columns = (side // patch for side in previous.shape[:2])
            patches = previous.reshape(rows, patch, columns, -1).swapaxes(1, 2)
            net_input = patches.reshape(rows, columns, -1)
            return pool.by_token(lambda x: self._times("adapter", x.astype(np.float16)), net_input)
        if skip is None:
            return pool.by_token(widen, previous)
        if entry == "up":
            coarse = pool.by_token(functools.partial(self._times, "up"), previous)
        else:
            coarse = pool.by_token(lambda z: widen(z) * weights["up_scale"], previous)
        return pool.by_token(
            lambda s, up: fn.fma(widen(s), weights["skip_scale"], up),
            skip,
            _upsampled(coarse, skip),
        )

    def _ffn(self, x_wide: Array) -> Array:
        x, start = r8(x_wide), self._skip("ffn_skip", x_wide)
        if self.block.ffn == "dense":
            return self._times("w2", fn.activation(self._times("w1", x)), start)
        if self.block.ffn == "expert":  # every expert reads all channels
            inputs = np.broadcast_to(x, (self.block.heads, *x.shape))
        else:  # every branch reads its own 64
            inputs = r8(self._times("w0", x)).reshape(len(x), -1, 64).swapaxes(0, 1)
        branches = r8(self._times("w2", fn.activation(self._times("w1", inputs))))
        return self._times("w3", branches.swapaxes(0, 1).reshape(x.shape), start)

    def _qkv(self, y_wide: Array) -> Array:
        """[T, C] to [T, A, 3, D]."""
        qkv = self._times("qkv", r8(y_wide)).reshape(len(y_wide), -1, 3, HEAD_WIDTH)
        qkv[:, :, :2] = fn.normalised(qkv[:, :, :2])
        if self.block.kind == "global":
            qkv[:, :, 0] *= np.float16(GLOBAL_QUERY_GAIN)
        qkv[:, :, 0] *= self.weights["head_scale"][:, None]
        return r8(qkv)

    def _window_attention(self, pool: RowPool, qkv: Array) -> Array:
        """[H, W, A, 3, D] to [H, W, C]. Positions outside the grid are zero tokens, not masked."""

        def attend(windows: Array) -> Array:
            q, k, v = windows.transpose(3, 0, 2, 1, 4)  # each [N, A, 64, D]
            e = fn.window_exp(self.gemm(q, k.mT, self.weights["prior"]))
            shares = r8(e * fn.reciprocal(fn.sum_of_64(e))[..., None])
            return r8(self.gemm(shares, v)).swapaxes(1, 2)

        (dx, dy), (height, width, *head) = SHIFTS[self.block.phase], qkv.shape
        rows, columns = (round_up(side, WINDOW) // WINDOW for side in (height + dy, width + dx))
        inside = np.s_[dy : dy + height, dx : dx + width]
        grid = np.zeros((rows * WINDOW, columns * WINDOW, *head), np.uint8)
        grid[inside] = qkv
        # A window's slots are numbered by 4x4 quadrant, then by rows within the quadrant.
        slots = grid.reshape(rows, 2, 4, columns, 2, 4, -1).transpose(0, 3, 1, 4, 2, 5, 6)
        out = pool.by_row(attend, slots.reshape(-1, _SLOTS, *head))
        out = out.reshape(rows, columns, 2, 2, 4, 4, -1).transpose(0, 2, 4, 1, 3, 5, 6)
        return out.reshape(*grid.shape[:2], -1)[inside]

    def _global_attention(self, pool: RowPool, qkv: Array) -> Array:
        """The same. Zero keys fill the last run of 64, and their weights are then taken off."""
        tokens = qkv.reshape(-1, *qkv.shape[2:])
        missing = -len(tokens) % _SLOTS
        _, k, v = np.pad(tokens, [(0, missing)] + [(0, 0)] * 3).transpose(2, 1, 0, 3)
        keys, values = np.ascontiguousarray(k.mT), np.ascontiguousarray(v)
        excess = np.float16(missing) * fn.global_exp(np.zeros(1, np.float16))

        def attend(q: Array) -> Array:
            e = fn.global_exp(self.gemm(q.swapaxes(0, 1), keys))  # [A, queries, keys]
            total = fn.in_order(fn.sum_of_64(e.reshape(*e.shape[:2], -1, _SLOTS)), -1) - excess
            return r8(self.gemm(r8(e), values) * fn.reciprocal(total)[..., None]).swapaxes(0, 1)

        out = pool.by_row(attend, tokens[:, :, 0], row_values=keys.size // HEAD_WIDTH // 16)
        return out.reshape(*qkv.shape[:2], -1)

    def _project(self, attended: Array, y_wide: Array) -> Array:
        return self._times("projection", attended, self._skip("attention_skip", y_wide))

    def _leave(self, pool: RowPool, z_wide: Array) -> Array:
        if self.block.exit == "head":
            (rows, columns, _), patch = z_wide.shape, self.block.patch
            head = pool.by_token(functools.partial(self._times, "head"), z_wide)
            pixels = head.reshape(rows, columns, patch, -1).swapaxes(1, 2)
            return pixels.reshape(rows * patch, columns * patch, -1)
        pooled = fn.pool(z_wide)
        if self.block.exit == "pool":
            return pooled
        return pool.by_token(lambda x: r8(self._times("down", x)), pooled)

    def run(self, pool: RowPool, previous: Array, skip: Array | None) -> tuple[Array, Array]:
        """The block's output [H, W, C], and what its exit step hands to the next block."""
        wide = self._enter(pool, previous, skip)
        if self.block.kind != "bridge":
            attention: Callable[[RowPool, Array], Array] = (
                self._window_attention if self.block.kind == "window" else self._global_attention
            )
            wide = pool.by_token(self._ffn, wide)
            attended = attention(pool, pool.by_token(self._qkv, wide))
            wide = pool.by_token(self._project, attended, wide)
        z = pool.by_token(r8, wide)
        return z, z if self.block.exit == "none" else self._leave(pool, wide)


class ExactEngine(Engine):
    backend, device, context = "native", "cpu", CpuContext()

    def __init__(self, model: RendererModel, precision: str, threads: int) -> None:
        super().__init__(model, precision, threads)
        has_avx2 = instruction_set().name.startswith(("avx", "amx"))
        gemm = TensorCore(precision == "exact-blackwell", has_avx2)
        self._steps = [ExactBlock(model, block, gemm) for block in blocks_of(model.layout)]

    def passes(self, *, checked: bool) -> ExactPasses:
        return ExactPasses(self)

    def peak_bytes(self, size: Size, *, history: bool) -> int:
        """It holds the whole input, several copies of the finest level, and NumPy's steps."""
        finest = 12 * self.layout.levels[0].width // self.layout.patch**2
        return self.plan_for(size).size.area * (finest + (350 if history else 150))

    def walk(self, net_input: Array) -> Iterator[tuple[Block, Array, Array]]:
        """Each block, its output [H, W, C] in E4M3 codes, and what it hands to the next."""
        x = net_input
        skips: dict[int | None, Array] = {}
        with RowPool(self.threads) as pool:
            for step in self._steps:
                with np.errstate(over="ignore", invalid="ignore"):
                    z, x = step.run(pool, x, skips.pop(step.block.skip, None))
                if step.block.exit in ("pool", "down"):
                    skips[step.block.index] = z
                yield step.block, z, x

    def _run(self, plan: Plan, net_input: Array) -> Array:
        try:
            for _, _, handed_on in self.walk(net_input):
                head = handed_on
        except MemoryError as error:
            raise RelumeError(
                f"There is not enough memory for a {plan.size} input in exact precision. "
                "Scale the frame down, or choose fp8."
            ) from error
        return head.astype(np.float32)
