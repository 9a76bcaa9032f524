"""Walking the plan on the CPU kernels."""

import logging
import os
import threading

from relume.arrays import Array
from relume.engines.base import Engine, FrameInputs, enough_memory
from relume.engines.native import _kernels
from relume.engines.native.buffers import Buffers, level_pack
from relume.engines.native.packing import pack_block
from relume.engines.native.recycling import Recycler
from relume.engines.native.team import Team
from relume.errors import RelumeError
from relume.network.geometry import field_size
from relume.network.layout import HEAD_VALUES
from relume.network.plan import Block, Plan, blocks_of, make_plan
from relume.weights.model import Model, Precision

_log = logging.getLogger("relume")


def instruction_set() -> _kernels.InstructionSet:
    """The best set that this CPU has, or the one that RELUME_ISA names."""
    usable = {option.name: option for option in _kernels.usable_instruction_sets()}
    name = os.environ.get("RELUME_ISA") or next(iter(usable))
    if name not in usable:
        raise RelumeError(
            f"RELUME_ISA is {name!r}, but this CPU runs only {', '.join(usable)}. "
            "Set it to one of those, or unset it."
        )
    return usable[name]


def _int8_set(model: Model) -> _kernels.InstructionSet:
    if model.precision != "float":
        raise RelumeError(
            f"{model.name} was trained for {model.precision}, and int8 is for models that were "
            "trained in float. Leave the precision out."
        )
    isa = instruction_set()
    if twin := _kernels.int8_twin(isa):
        if isa.name == "amxbf16":
            _log.warning("On this CPU int8 is slower than float, which uses AMX. Leave it out.")
        return twin
    raise RelumeError(
        f"Precision int8 needs AVX2, or AVX-512 with VNNI, and the kernels here are {isa.name}. "
        "Leave the precision out."
    )


class NativeEngine(Engine):
    backend, device = "native", "cpu"

    def __init__(self, model: Model, precision: str, threads: int) -> None:
        super().__init__(model, precision, threads)
        self.isa = _int8_set(model) if precision == "int8" else instruction_set()
        rounding: Precision = "fp8" if precision == "fp8" else "float"
        self._runner = _kernels.Runner(self.isa, precision == "fp8")
        self._team = Team(threads)
        with enough_memory(f"the weights of {model.name}", "Choose a smaller model"):
            self._blocks = [
                pack_block(model, block, rounding, self.isa, self.pool)
                for block in blocks_of(model.layout)
            ]
        self._buffers: Buffers | None = None
        self._heads = Recycler()
        self._one_frame = threading.Lock()

    @property
    def pool(self) -> _kernels.Pool:
        return self._team.pool

    def run_frame(self, frame: FrameInputs) -> Array:
        """The head of a frame's whole field. The lanes are made window by window."""
        plan = make_plan(self.layout, field_size(self.layout, frame.size))
        return self._walk(plan, None, _kernels.Frame(**vars(frame)))

    def _run(self, plan: Plan, lanes: Array) -> Array:
        return self._walk(plan, lanes, None)

    def _walk(self, plan: Plan, lanes: Array | None, frame: _kernels.Frame | None) -> Array:
        with self._one_frame, enough_memory(f"a {plan.field} field", "Scale the frame down"):
            if self._buffers is None or self._buffers.plan.field != plan.field:
                self._buffers = None  # free the old before making the new
                self._buffers = self.make_buffers(plan)
            head = self._heads.empty((plan.field.height, plan.field.width, HEAD_VALUES))
            for block in plan.blocks:
                self.run_block(block, self._buffers, lanes, frame, head)
        return head

    def make_buffers(self, plan: Plan) -> Buffers:
        return Buffers(plan, level_pack(self.isa, self.precision))

    def run_block(
        self,
        block: Block,
        buffers: Buffers,
        lanes: Array | None,
        frame: _kernels.Frame | None,
        head: Array,
    ) -> None:
        """Run one block in place, with the product that brings its input up or its output down."""
        packed, below, pool = self._blocks[block.index], block.level + 1, self.pool
        coarse = None
        if block.entry == "merge" or block.exit == "pool":
            coarse = buffers.levels[below]
        elif block.entry == "up":
            coarse = buffers.between(below, block.width)
            self._runner.linear(pool, packed.weights["up"], buffers.levels[below], coarse, False)
        elif block.exit == "down":
            coarse = buffers.between(below, block.width // buffers.pack)
        if coarse is not None and block.exit in ("pool", "down"):
            coarse[-1] = coarse[:, -1] = 0  # the margin, which no token is pooled into
        level = buffers.levels[block.level]
        self._runner.block(pool, packed.kernel, level, coarse, lanes, frame, head)
        if coarse is not None and block.exit == "down":
            self._runner.linear(pool, packed.weights["down"], coarse, buffers.levels[below], True)
