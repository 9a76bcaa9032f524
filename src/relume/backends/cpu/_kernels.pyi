from enum import Enum

from relume.arrays import Array

PANEL: int
BYTE_PACK: int
CODE_PACK: int
PREDICTIONS: int
DETAIL_OUTPUTS: int
SAMPLE_PLANES: int
MARGIN: int
EDGE: int

Kind = Enum("Kind", ["window", "global", "bridge"])
Ffn = Enum("Ffn", ["dense", "expert", "split"])
Entry = Enum("Entry", ["none", "adapter", "up", "merge"])
Exit = Enum("Exit", ["none", "pool", "down", "head"])
Storage = Enum("Storage", ["operands", "codes", "bytes"])

class InstructionSet:
    name: str
    pack: int
    by_output: bool
    byte_weight: int

class Pool:
    def __init__(self, threads: int, /) -> None: ...

class Block:
    def __init__(
        self,
        kind: Kind,
        ffn: Ffn,
        entry: Entry,
        exit: Exit,
        width: int,
        patch: int,
        wide_residual: bool,
        shift_x: int,
        shift_y: int,
        pack: int,
        storage: Storage,
        weights: dict[str, Array],
        /,
    ) -> None: ...

class Frame:
    def __init__(
        self,
        colour: Array,
        history: Array | None,
        confidence: Array | None,
        mask: Array | None,
        tone: float,
        structure: float,
        counter: int,
        style: int,
        auto_mask: bool,
        skin: float,
        mask_blend: int,
    ) -> None: ...

class Runner:
    def __init__(self, instruction_set: InstructionSet, fp8: bool, /) -> None: ...
    def block(
        self,
        pool: Pool,
        block: Block,
        level: Array,
        coarse: Array | None,
        net_input: Array | None,
        frame: Frame | None,
        head: Array | None,
    ) -> None: ...
    def linear(
        self, pool: Pool, weights: Array, source: Array, result: Array, to_level: bool
    ) -> None: ...

class UpscalerBlock:
    def __init__(
        self,
        pack: int,
        width: int,
        heads: int,
        inputs: int,
        outputs: int,
        weights: dict[str, Array],
        /,
    ) -> None: ...

class UpscalerDetail:
    def __init__(self, pack: int, weights: dict[str, Array], /) -> None: ...

class UpscalerFrame:
    def __init__(
        self,
        colour: Array,
        motion: Array | None,
        depth: Array | None,
        size: tuple[int, int],
        hdr: bool,
        reset: bool,
        jitter: tuple[float, float],
        old_jitter: tuple[float, float],
        exposure: float,
        old_exposure: float,
        buffers: dict[str, Array],
    ) -> None: ...

class UpscalerStages:
    def __init__(self, instruction_set: InstructionSet, /) -> None: ...
    def brightness(self, pool: Pool, colour: Array, /) -> float: ...
    def inputs(self, pool: Pool, frame: UpscalerFrame, /) -> None: ...
    def block(
        self,
        pool: Pool,
        block: UpscalerBlock,
        source: Array,
        target: Array,
        grid: tuple[int, int],
        shifts: tuple[int, int],
        skip: Array | None,
    ) -> None: ...
    def head(self, pool: Pool, frame: UpscalerFrame, detail: UpscalerDetail | None) -> None: ...
    def canvas(self, pool: Pool, frame: UpscalerFrame, /) -> None: ...

def stride_for(width: int, /) -> int: ...
def usable_instruction_sets() -> list[InstructionSet]: ...
def int8_twin(isa: InstructionSet, /) -> InstructionSet | None: ...
def pack_codes(pool: Pool, codes: Array, packed: Array, pack: int, by_output: bool) -> None: ...
def pack_matrices(source: Array, packed: Array, pack: int, by_output: bool) -> None: ...
def to_colour(isa: InstructionSet, pool: Pool, frame: Array, colour: Array) -> None: ...
def reproject(
    isa: InstructionSet, pool: Pool, history: Array, motion: Array, result: Array
) -> None: ...
def blend_history(
    isa: InstructionSet,
    pool: Pool,
    colour: Array,
    head: Array,
    history: Array | None,
    confidence: Array | None,
    blend_scale: float,
    predicted: Array,
) -> None: ...
def apply_edit(
    isa: InstructionSet,
    pool: Pool,
    frame: Array,
    colour: Array,
    predicted: Array,
    mask: Array | None,
    intensity: float,
    result: Array,
) -> None: ...
def enlarge_edit(
    pool: Pool,
    edit: Array,
    small: Array,
    colour: Array,
    repeats: bool,
    epsilon: float,
    shade_floor: float,
    glow_floor: float,
    result: Array,
) -> None: ...
def mismatch(
    isa: InstructionSet, pool: Pool, previous: Array, current: Array, motion: Array, result: Array
) -> None: ...
