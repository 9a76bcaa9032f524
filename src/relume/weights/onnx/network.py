"""The network in standard ONNX operators, for a field of any size.

It computes what `engines/torch/` does, arranged so that runtimes make few passes over memory.
Letters in shapes: B pictures of H x W tokens with C channels; N groups of T tokens; A heads of D.
"""

import math

from onnx import TensorProto

from relume.arrays import Array
from relume.network import constants
from relume.network.geometry import SHIFTS, WINDOW
from relume.network.layout import HEAD_VALUES, HEAD_WIDTH, LANES
from relume.network.plan import Block, blocks_of
from relume.weights.model import Model, Precision
from relume.weights.onnx.graph import Value
from relume.weights.orders import SLOTS

Grid = tuple[Value, Value]  # tokens down and across


def _multiples(side: Value, unit: int, extra: int = 0) -> Value:
    """How many units cover `side + extra`."""
    return side.op("Add", [extra + unit - 1]) / [unit]


def _pad(x: Value, top: int, left: int, bottom: Value, right: Value) -> Value:
    return x.op("Pad", x.graph.join(0, top, left, 0, 0, bottom, right, 0))


def _crop(x: Value, top: int, left: int, bottom: Value, right: Value) -> Value:
    return x.op("Slice", [top, left], x.graph.join(bottom, right), [1, 2])


class _Step:
    """One block of the plan."""

    def __init__(self, block: Block, weights: dict[str, Array], fp8: bool, grid: Grid) -> None:
        self.block, self.weights, self.fp8, self.grid = block, weights, fp8, grid
        self.halves = grid[0] / [2], grid[1] / [2]

    def r8(self, x: Value) -> Value:
        if not self.fp8:
            return x
        return x.op("Cast", to=TensorProto.FLOAT8E4M3FN).op("Cast", to=TensorProto.FLOAT)

    def enter(self, z: Value, skip: Value | None) -> Value:
        weights, (height, width), patch = self.weights, self.grid, self.block.patch
        if self.block.entry == "adapter":
            if patch > 1:
                z = z.reshape(-1, patch, width, patch * LANES).permute(0, 2, 1, 3)
            return z.reshape(-1, height, width, patch**2 * LANES) @ weights["adapter"]
        if skip is None:
            return z
        z, columns, c = _crop(z, 0, 0, *self.halves), self.halves[1], self.block.width
        coarse = z @ weights["up"] if self.block.entry == "up" else z * weights["up_scale"]
        fine = (skip * weights["skip_scale"]).reshape(-1, 2, columns, 2, c)
        return (fine + coarse.reshape(-1, 1, columns, 1, c)).reshape(-1, height, width, c)

    def hidden_layer(self, x: Value) -> Value:
        v, w2 = x @ self.weights["w1"], x.graph.weight(self.weights["w2"])
        t, gain = v.op("Clip", -4.0, 4.0), constants.KAPPA / 8
        hidden = v * (t * (8.0 - t.op("Abs")) + 16.0)
        return self.r8(hidden * gain) @ w2 if self.fp8 else hidden @ (w2 * gain)

    def ffn(self, x: Value) -> Value:
        c = self.block.width
        if self.block.ffn == "dense":
            return self.hidden_layer(x)
        if self.block.ffn == "expert":
            inputs = x.reshape(1, -1, c)
        else:
            inputs = self.r8(x @ self.weights["w0"]).reshape(-1, c // 64, 64).permute(1, 0, 2)
        branches = self.r8(self.hidden_layer(inputs)).permute(1, 0, 2)
        return branches.reshape(-1, *self.grid, c) @ self.weights["w3"]

    def attend(self, y: Value) -> Value:
        """Among the tokens of each group: [N, T, C] to [N, T, C]."""
        block, windowed = self.block, self.block.kind == "window"
        exp = constants.WINDOW_EXP if windowed else constants.GLOBAL_EXP
        unit = math.log(2) / exp.steps  # so that a weight is e to the power of its score
        slope = exp.slope * unit
        scale = self.weights["head_scale"][:, None]
        scale = scale * (1 if windowed else constants.GLOBAL_QUERY_GAIN)
        matrices = self.weights["qkv"].reshape(block.width, -1, 3, HEAD_WIDTH)
        q, k, v = (
            (y @ matrices[:, :, part].reshape(block.width, -1)).reshape(0, 0, -1, HEAD_WIDTH)
            for part in range(3)
        )

        def length(w: Value) -> Value:
            return w.op("ReduceL2", [-1]).op("Max", constants.LEAST_SQUARED_LENGTH**0.5)

        q = self.r8(q * y.graph.node("Div", scale if self.fp8 else scale * slope, length(q)))
        scores = q.permute(0, 2, 1, 3) @ self.r8(k / length(k)).permute(0, 2, 3, 1)  # [N, A, T, T]
        scores = scores * slope if self.fp8 else scores
        if windowed:
            scores += y.graph.weight(self.weights["prior"][:, SLOTS][:, :, SLOTS]) * slope
        scores = scores.op("Clip", (exp.low - exp.offset) * unit, (exp.high - exp.offset) * unit)
        v = self.r8(v).permute(0, 2, 1, 3)
        if windowed or not self.fp8:
            out = self.r8(scores.op("Softmax")) @ v
        else:  # the weights are rounded before they are normalised
            weight = (scores + (exp.offset - 15 * exp.steps) * unit).op("Exp")
            out = self.r8(weight) @ v / weight.op("ReduceSum", [-1])
        return self.r8(out).permute(0, 2, 1, 3).reshape(0, 0, -1) @ self.weights["projection"]

    def attention(self, y: Value) -> Value:
        (height, width), c = self.grid, self.block.width
        if self.block.kind == "global":
            return self.attend(y.reshape(0, -1, c)).reshape(0, height, width, c)
        dx, dy = SHIFTS[self.block.phase]
        rows, columns = _multiples(height, WINDOW, dy), _multiples(width, WINDOW, dx)
        tall, wide = rows * [WINDOW], columns * [WINDOW]
        bottom, right = height.op("Add", [dy]), width.op("Add", [dx])
        y = _pad(y, dy, dx, tall - bottom, wide - right)
        windows = y.reshape(-1, WINDOW, columns, WINDOW * c).permute(0, 2, 1, 3)
        out = self.attend(windows.reshape(-1, WINDOW**2, c))
        out = out.reshape(-1, columns, WINDOW, WINDOW * c).permute(0, 2, 1, 3)
        return _crop(out.reshape(-1, tall, wide, c), dy, dx, bottom, right)

    def head(self, z: Value) -> Value:
        (height, width), patch = self.grid, self.block.patch
        z = (z @ self.weights["head"]).reshape(-1, width, patch, patch * HEAD_VALUES)
        return z.permute(0, 2, 1, 3).reshape(-1, height * [patch], width * [patch], HEAD_VALUES)

    def pool(self, z: Value, coarse: Grid) -> Value:
        (rows, columns), c = self.halves, self.block.width
        z = z.reshape(-1, 2, self.grid[1] * [c]).op("ReduceMean", [1])
        z = z.reshape(-1, 2, c).op("ReduceMean", [1]).reshape(-1, rows, columns, c)
        z = self.r8(_pad(z, 0, 0, coarse[0] - rows, coarse[1] - columns))
        return z if self.block.exit == "pool" else self.r8(z @ self.weights["down"])

    def run(self, previous: Value, skip: Value | None) -> Value:
        """The block's output, before it is rounded."""
        x = self.enter(previous, skip)
        if self.block.kind == "bridge":
            return x
        for gain, branch in (("ffn_skip", self.ffn), ("attention_skip", self.attention)):
            rounded = self.r8(x)
            x = (x if self.block.wide_residual else rounded) * self.weights[gain] + branch(rounded)
        return x


def head_of(lanes: Value, model: Model, precision: Precision) -> Value:
    """Lanes [B, Fh, Fw, 16] to head values [B, Fh, Fw, 4]."""
    grids = [(lanes.side(1) / [model.layout.patch], lanes.side(2) / [model.layout.patch])]
    for _ in model.layout.levels:
        height, width = (_multiples(side, 8) * [4] for side in grids[-1])
        grids.append((height, width))
    x = lanes
    skips: dict[int, Value] = {}
    for block in blocks_of(model.layout):
        lanes.graph.scope = f"block{block.index}"
        weights = model.block_weights(block, precision)
        step = _Step(block, weights, precision == "fp8", grids[block.level])
        z = step.run(x, None if block.skip is None else skips.pop(block.skip))
        if block.exit == "none":
            x = step.r8(z)
        elif block.exit == "head":
            x = step.head(z)
        else:
            x, skips[block.index] = step.pool(z, grids[block.level + 1]), step.r8(z)
    return x
