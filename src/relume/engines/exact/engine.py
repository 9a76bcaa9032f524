"""Walking the plan with the original's own arithmetic."""

from collections.abc import Iterator

import numpy as np

from relume.arrays import Array
from relume.engines.base import Engine
from relume.engines.exact.arithmetic import TensorCore
from relume.engines.exact.block import ExactBlock
from relume.engines.exact.team import Team
from relume.engines.native.engine import instruction_set
from relume.errors import RelumeError
from relume.network.plan import Block, Plan, blocks_of
from relume.weights.model import Model


class ExactEngine(Engine):
    backend, device = "native", "cpu"

    def __init__(self, model: Model, precision: str, threads: int) -> None:
        super().__init__(model, precision, threads)
        has_avx2 = instruction_set().name.startswith(("avx", "amx"))
        product = TensorCore(precision == "exact-blackwell", has_avx2)
        self._steps = [ExactBlock(model, block, product) for block in blocks_of(model.layout)]

    def walk(self, lanes: Array) -> Iterator[tuple[Block, Array, Array]]:
        """Each block, its output [H, W, C] in E4M3 codes, and what it hands to the next."""
        x = lanes
        skips: dict[int | None, Array] = {}
        with Team(self.threads) as team:
            for step in self._steps:
                with np.errstate(over="ignore", invalid="ignore"):
                    z, x = step.run(team, x, skips.pop(step.block.skip, None))
                if step.block.exit in ("pool", "down"):
                    skips[step.block.index] = z
                yield step.block, z, x

    def _run(self, plan: Plan, lanes: Array) -> Array:
        try:
            for _, _, handed_on in self.walk(lanes):
                head = handed_on
        except MemoryError as error:
            raise RelumeError(
                f"There is not enough memory for a {plan.field} field in exact precision. "
                "Scale the frame down, or choose fp8."
            ) from error
        return head.astype(np.float32)
