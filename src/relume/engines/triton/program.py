"""From a block of the plan to its launches."""

from collections.abc import Iterator

from torch import Tensor
from triton import cdiv, next_power_of_2

from relume.engines.triton.buffers import GROUP, Buffers
from relume.engines.triton.kernels import attention, ends, products, window
from relume.engines.triton.launch import Launch
from relume.engines.triton.packing import Weights
from relume.engines.triton.sources import Frame, Source
from relume.network.geometry import SHIFTS, WINDOW
from relume.network.plan import Block


class BlockProgram:
    def __init__(self, block: Block, weights: Weights, buffers: Buffers) -> None:
        self._block, self._weights, self._buffers = block, weights, buffers
        self._level, self._grid = buffers.levels[block.level], buffers.plan.grids[block.level]

    def launches(self, first: Source) -> Iterator[Launch]:
        """Only the block with the adapter reads `first`."""
        block, levels = self._block, self._buffers.levels
        entry: str = block.entry
        if entry == "adapter":
            source, entry = first, "frame" if isinstance(first.values, Frame) else "lanes"
        else:
            source = Source(None if entry == "none" else levels[block.level + 1])
        if self._buffers.is_fused(block):
            yield self._fused(source, entry)
            return
        if entry != "none":
            yield self._enter(source, entry)
        if block.kind != "bridge":
            yield from self._feed_forward()
            yield from self._global_attention() if block.kind == "global" else self._window_heads()
            yield from self._leave()

    def _windows(self, dx: int = 0, dy: int = 0, *, pools: bool = False) -> tuple[int, int]:
        """Across and down. With a pool, they also cover the margin of the level below."""
        columns, rows = self._grid
        if pools:
            columns, rows = (2 * side for side in self._buffers.plan.grids[self._block.level + 1])
        return cdiv(columns + dx, WINDOW), cdiv(rows + dy, WINDOW)

    def _constants(self, **more: int | str) -> dict[str, int | str]:
        return {"C": self._block.width, **more, "FP8": self._buffers.fp8}

    def _ends(self, entry: str, leave: str) -> dict[str, int | str]:
        """Constants that no step reads are 0, so that blocks which differ only there share code."""
        block = self._block
        return {
            "BELOW": block.coarse_width if entry == "up" or leave == "down" else 0,
            "PATCH": block.patch if block.entry == "adapter" or leave == "head" else 0,
            "ENTRY": entry,
        }

    def _fused(self, source: Source, entry: str) -> Launch:
        block, buffers = self._block, self._buffers
        shift, pools = SHIFTS[block.phase], block.exit in ("pool", "down")
        out = buffers.head if block.exit == "head" else None
        out = buffers.levels[block.level + 1] if pools else out
        windows = self._windows(*shift, pools=pools)
        return Launch(
            window.window_block,
            lambda _: windows,
            (self._level, source.values, out, self._weights, *self._grid, *shift, *source[1:]),
            self._constants(
                TILE=next_power_of_2(block.width),
                FFN=block.ffn,
                **self._ends(entry, block.exit),
                EXIT=block.exit,
            ),
        )

    def _enter(self, source: Source, entry: str) -> Launch:
        weights = self._weights.only("adapter", "up", "up_scale", "skip_scale")
        return Launch(
            ends.enter,
            lambda tiles: (*self._windows(), cdiv(self._block.width, tiles["OUTPUTS"])),
            (self._level, source.values, weights, *self._grid, *source[1:]),
            self._constants(**self._ends(entry, "none")),
        )

    def _linear(
        self, source: Tensor, name: str, out: Tensor, epilogue: str, skip: Tensor | None = None
    ) -> Launch:
        weights = getattr(self._weights, name)
        outputs, inputs = weights.shape
        count = self._buffers.plan.grids[self._block.level + (name == "down")].area
        return Launch(
            products.linear,
            lambda tiles: (cdiv(count, tiles["TOKENS"]), cdiv(outputs, tiles["OUTPUTS"])),
            (source, weights, skip, out, count),
            {"K": inputs, "N": outputs, "EPILOGUE": epilogue, "FP8": self._buffers.fp8},
        )

    def _feed_forward(self) -> Iterator[Launch]:
        block, level, inner, count = self._block, self._level, self._buffers.inner, self._grid.area
        if block.ffn == "dense":
            yield self._linear(level, "w1", inner, "cubic")
        else:
            yield Launch(
                products.branches,
                lambda _: (cdiv(count, GROUP), block.shapes()["w1"][0]),
                (level, inner, self._weights.only("w0", "w1", "w2"), count),
                self._constants(FFN=block.ffn),
            )
        last = "w2" if block.ffn == "dense" else "w3"
        yield self._linear(inner, last, level, "residual", self._weights.ffn_skip)

    def _window_heads(self) -> Iterator[Launch]:
        shift, weights = SHIFTS[self._block.phase], self._weights.only("qkv", "head_scale", "prior")
        yield Launch(
            attention.window_head,
            lambda _: (*self._windows(*shift), self._block.heads),
            (self._level, self._buffers.inner, weights, *self._grid, *shift),
            self._constants(),
        )

    def _global_attention(self) -> Iterator[Launch]:
        heads, weights = self._buffers.spare, self._weights.only("qkv", "head_scale")
        count = self._grid.area
        groups = cdiv(count, GROUP)
        for kernel, arguments in (
            (attention.global_heads, (self._level, heads, weights)),
            (attention.global_attention, (heads, self._buffers.inner)),
        ):
            yield Launch(
                kernel,
                lambda _: (groups, self._block.heads),
                (*arguments, count, groups),
                self._constants(),
            )

    def _leave(self) -> Iterator[Launch]:
        block, buffers, level = self._block, self._buffers, self._level
        if block.exit == "none":
            skip = self._weights.attention_skip
            yield self._linear(buffers.inner, "projection", level, "residual", skip)
            return
        is_head, below = block.exit == "head", buffers.levels[block.level + 1]
        out = {"head": buffers.head, "pool": below, "down": buffers.spare}[block.exit]
        weights = self._weights.only("projection", "attention_skip", "head")
        yield Launch(
            ends.leave,
            lambda tiles: (
                *self._windows(pools=not is_head),
                1 if is_head else cdiv(block.width, tiles["OUTPUTS"]),
            ),
            (level, buffers.inner, out, weights, *self._grid),
            self._constants(PATCH=block.patch if is_head else 0, HEAD=is_head),
        )
        if block.exit == "down":
            yield self._linear(buffers.spare, "down", below, "none")
