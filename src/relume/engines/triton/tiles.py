"""The tile sizes worth timing for each launch. `benchmarks/gpu_compile.py` reports on them all."""

from triton import next_power_of_2

from relume.engines.triton.launch import Launch, Tiles
from relume.engines.triton.targets import Target
from relume.weights.model import Precision

_STEP_BYTES = 128  # of each token in one step of a product: a cache line, and the widest swizzle


def _window(width: int, target: Target) -> list[tuple[int, int, int]]:
    """HIDDEN, warps and stages. With four warps or fewer, products chain within registers."""
    if target.capability == 90:
        return [(64, 4, 1), (128, 8 if width > 128 else 4, 2 if width > 32 else 1)]
    if target.name.startswith("gfx9"):
        return [(64, 4, 1), (128, 4, 1)] if width <= 128 else [(64, 4, 1)]
    if width == 32:
        return [(64, 4, 1), (32, 2, 1)]
    return [(64, 4, 1), (32, 4, 2)] if width == 64 else [(64, 8, 1), (32, 4, 1)]


def candidates(launch: Launch, target: Target, precision: Precision) -> list[Tiles]:
    """The plainest first. They are few, since each takes seconds to compile at first use."""
    sizes = {name: value for name, value in launch.constants.items() if isinstance(value, int)}
    if launch.name == "window_block":
        options = _window(sizes["TILE"], target)
        return [{"HIDDEN": h, "num_warps": w, "num_stages": s} for h, w, s in options]
    usual = {"num_warps": 4, "num_stages": 2 if target.is_amd else 3}
    if launch.name == "global_attention":
        return [usual]
    inputs = sizes.get("K") or sizes.get("BELOW") or sizes["C"]
    usual["STEP"] = min(
        _STEP_BYTES // min(target.operand(precision).itemsize, 2), next_power_of_2(inputs)
    )
    if launch.name == "linear":
        small = {**usual, "TOKENS": 64, "OUTPUTS": 64}
        large = [
            {**small, "OUTPUTS": 128},
            {**usual, "TOKENS": 128, "OUTPUTS": 128, "num_warps": 8},
        ]
        return [small, *large] if sizes["N"] >= 256 else [small]
    if launch.name not in ("enter", "leave"):
        return [usual]
    warps = (4, 8) if target.name.startswith("gfx1") else (4,)  # RDNA spills with four
    return [{**usual, "OUTPUTS": 64, "num_warps": count} for count in warps]
