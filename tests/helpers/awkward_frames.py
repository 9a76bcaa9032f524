"""Checks a build of the kernels on awkward layouts and sizes, without PyTorch or pytest.

The scripts in tests/checks and the wheel builds run it. Arguments name instruction sets; by default
it takes all that the CPU has. Each is held to the portable set, and that to a stored result.
"""

import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import upscaler_streams
from support import FIXTURES, INSTRUCTION_SETS, LAYOUTS, relative_rms

import relume
from relume.backends.base import FrameInputs
from relume.backends.cpu import _kernels, renderer
from relume.backends.cpu.renderer import CpuPasses
from relume.backends.passes import PixelPasses, make_input
from relume.geometry import Size
from relume.models.renderer.model import stand_in
from relume.models.renderer.plan import make_plan, padded_size

rng = np.random.default_rng(0)
renderer.COMPACT_WIDTH = 128  # so that these small layouts have compact blocks too


def engine_on(isa, model, precision, threads=3):
    os.environ["RELUME_ISA"] = isa
    return relume.create_engine(model, backend="native", precision=precision, threads=threads)


def tolerance(isa):
    return 0.01 if "bf16" in isa else 1e-4


def check_stored_result(isa):
    stored = np.load(FIXTURES / "model-v1.npz")
    head = engine_on(isa, FIXTURES / "model-v1.safetensors", "float").run(stored["lanes"])
    assert relative_rms(head, stored["head"]) < tolerance(isa)


def check_float(isa, model):
    """On one thread, which fuses windows, and on three, which take small levels in steps."""
    net_input = rng.normal(0, 0.5, (8, 40, 16)).astype(np.float32)
    alone, shared = (engine_on(isa, model, "float", threads).run(net_input) for threads in (1, 3))
    assert np.array_equal(alone, shared)
    portable = engine_on("portable", model, "float").run(net_input)
    assert relative_rms(alone, portable) < tolerance(isa)


def check_int8(isa, model):
    net_input = rng.normal(0, 0.5, (8, 40, 16)).astype("f4")
    model = replace(model, precision="float")
    plain = engine_on(isa, model, "float")
    if _kernels.int8_twin(plain.isa):
        alone, shared = (
            engine_on(isa, model, "int8", threads).run(net_input) for threads in (1, 3)
        )
        assert np.array_equal(alone, shared)
        assert relative_rms(alone, plain.run(net_input)) < 0.05


def check_fp8(isa, model):
    """Block by block on the same input, since roundings that flip would spread."""
    net_input, head = rng.normal(0, 0.5, (24, 8, 16)).astype(np.float32), np.zeros((24, 8, 4), "f4")
    plan = make_plan(model.layout, Size(8, 24))
    engines = [engine_on(name, model, "fp8") for name in (isa, "portable")]
    got, want = buffers = [engine.make_buffers(plan) for engine in engines]
    for block in plan.blocks:
        for engine, own in zip(engines, buffers, strict=True):
            engine.run_block(block, own, net_input, None, head)
        for first, second in zip(got.levels, want.levels, strict=True):
            assert (first.view(np.uint8) == second.view(np.uint8)).mean() > 0.97, block
            first[:] = second


def check_pixels(isa, engine, size, dtype, channels):
    colour, history, mask = rng.random((3, *size, 3), np.float32)
    inputs = FrameInputs(colour, history, mask[..., 0].copy(), mask)
    frame = (rng.random((*size, channels)) * (1 if dtype == "f4" else 255)).astype(dtype)
    spreads = rng.choice([0.1, 9, 1e30], (size[0], 1, 1), p=[0.6, 0.2, 0.2])
    motion = (rng.normal(size=(*size, 2)) * spreads + 0.5).astype(np.float32)
    head = rng.normal(0, 2, (*size, 4)).astype(np.float32)
    for step, *arguments in [
        ("to_colour", frame),
        ("reproject", history, motion),
        ("blend_history", inputs, head, 0.75),
        ("apply_edit", frame, inputs, history, 0.7),
    ]:
        got, want = (getattr(twin(engine), step)(*arguments) for twin in (CpuPasses, PixelPasses))
        assert abs(got - want.astype(float)).max() <= (1 if got.dtype.kind == "u" else 1e-5), step
    CpuPasses(engine).estimate_motion(history, colour)
    if channels == 4 and dtype == "u1":
        net_input = make_input(inputs, padded_size(engine.layout, inputs.size))
        assert relative_rms(engine.run_frame(inputs), engine.run(net_input)) < tolerance(isa)


def check_side_by_side(isa, model):
    net_input = rng.random((16, 16, 16), np.float32)
    first, second = (engine_on(isa, model, "fp8") for _ in range(2))
    with ThreadPoolExecutor(3) as pool:
        heads = list(pool.map(lambda engine: engine.run(net_input), (first, second, first)))
    assert all(np.array_equal(head, heads[0]) for head in heads)
    first.run(np.full_like(net_input, np.nan))


def check_upscaler(isa):
    for case in upscaler_streams.CASES.values():
        upscaler_streams.check_against_portable(isa, replace(case, frames=2))
    for hdr in (False, True):
        upscaler_streams.check_wild_values(isa, hdr)


if __name__ == "__main__":
    models = {name: stand_in(layout) for name, layout in LAYOUTS.items()}
    small = stand_in(replace(LAYOUTS["one-level"], patch=2, field=8))
    for isa in sys.argv[1:] or INSTRUCTION_SETS:
        check_stored_result(isa)
        for model in models.values():
            check_float(isa, model)
            check_fp8(isa, model)
            check_int8(isa, model)
        engine, sizes = engine_on(isa, small, "float"), [(1, 1), (9, 70), (33, 3)]
        for case in itertools.product(sizes, ("u1", "u2", "f4"), (3, 4)):
            check_pixels(isa, engine, *case)
        check_side_by_side(isa, models["one-level"])
        check_upscaler(isa)
        print(f"No fault found on {isa} in {relume.__file__}", flush=True)
    engine_on("portable", small, "exact").run(rng.random((8, 24, 16), np.float32))
