"""The upscaler's native engine, against the reference."""

import functools

import pytest
from support import INSTRUCTION_SETS
from upscaler_streams import CASES, clip, decibels, engine_on, model_of, run

from relume.upscaler.reference.engine import ReferenceEngine

pytestmark = pytest.mark.xdist_group("native-upscaler")  # so that each reference is made once


@functools.cache
def reference_frames(name):
    case = CASES[name]
    return run(ReferenceEngine(model_of(case)), case, clip(case))


@pytest.mark.parametrize("isa", INSTRUCTION_SETS)
@pytest.mark.parametrize("name", CASES)
def test_every_frame_of_a_clip_agrees_with_the_reference(name, isa):
    case = CASES[name]
    frames = run(engine_on(isa, model_of(case)), case, clip(case))
    pairs = zip(frames, reference_frames(name), strict=True)
    worst = min(decibels(got, want, case) for got, want in pairs)
    assert worst > (45 if "bf16" in isa else 80)
