"""Every kernel against the reference, in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("triton", reason="Triton has wheels only for Linux")

import interpreted
import torch
import triton
import triton.language as tl
from support import LAYOUTS, SMALL, relative_rms, scenery
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from relume import Controls, RelumeError, Renderer, create_engine
from relume.backends.base import FrameInputs
from relume.backends.passes import PixelPasses, make_input
from relume.backends.torch.renderer import nearest_e4m3, round_e4m3
from relume.backends.triton import check
from relume.backends.triton.kernels import arithmetic
from relume.backends.triton.kernels.blocks import window_tokens, write_head
from relume.backends.triton.kernels.inputs import frame_input
from relume.backends.triton.kernels.passes import apply_edit
from relume.backends.triton.launch import TESTED
from relume.backends.triton.passes import TritonPasses
from relume.backends.triton.program import Buffers, frame_source
from relume.geometry import Size
from relume.models.renderer.layout import NVIDIA_71, Layout, Level
from relume.models.renderer.model import stand_in
from relume.models.renderer.plan import make_plan

RNG = np.random.default_rng(0)
TINY = Layout((Level(32, 1),), Level(32, 1), patch=2, field=8)
WIDEST = Layout((Level(256, 1, "expert"), Level(512, 1, "split")), Level(32, 1), field=4)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    interpreted.correct(monkeypatch)


def engine_for(model, precision="float"):
    return create_engine(model, backend="triton", precision=precision, threads=1)


def extreme(model):
    """With the priors and head scales that real weights reach."""
    factors = {"prior": lambda t: np.where(t < -1, 33 * t, t), "head_scale": lambda t: t * 2.3}
    tensors = {k: factors.get(k.split(".")[2], np.copy)(t) for k, t in model.tensors.items()}
    return replace(model, tensors=tensors)


def worst_block(monkeypatch, layout, field, precision="float"):
    """Buffers start as NaN, so a value that is read before it is written shows."""
    interpreted.police(monkeypatch)
    monkeypatch.setattr(torch, "empty", poisoned(torch.empty))
    model = extreme(stand_in(layout))
    engine = engine_for(model, precision)
    with engine.context.working("a test"):
        given = check.trial_input(field, "cpu")
        return np.max([error for error, _ in check.block_errors(engine, model, given)])


def poisoned(empty):
    def make(*arguments, **options):
        tensor = empty(*arguments, **options)
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    return make


@pytest.mark.parametrize(
    ("layout", "field"), [("like-nvidia", (20, 12)), ("odd", (24, 8)), ("one-level", (36, 28))]
)
@pytest.mark.slow
def test_fused_blocks(monkeypatch, layout, field):
    assert worst_block(monkeypatch, LAYOUTS[layout], Size(*field)) < 1e-5


@pytest.mark.parametrize(
    ("layout", "field"),
    [
        (
            Layout((Level(96, 2, "expert"), Level(64, 1, "split")), Level(64, 1, "split"), 2),
            (24, 8),
        ),
        (Layout((Level(160, 1), Level(160, 1)), Level(32, 1), plain_stem=True), (4, 12)),
    ],
)
def test_wide_blocks_with_every_entry_and_exit(monkeypatch, layout, field):
    interpreted.fuse_up_to(monkeypatch, 32)  # so that narrow, quick blocks stand in
    assert worst_block(monkeypatch, layout, Size(*field)) < 1e-5


@pytest.mark.slow
def test_the_widest_fused_block_and_the_next(monkeypatch):
    interpreted.imitate(monkeypatch, "sm_90", -1)
    assert worst_block(monkeypatch, WIDEST, Size(4, 4)) < 2e-3


@pytest.mark.parametrize(("target", "choice"), [("sm_80", 0), ("sm_90", -1), ("gfx942", 0)])
def test_fp8_rounds_where_the_reference_does(monkeypatch, target, choice):
    """The wrong rounding on a residual costs 5%. Sums in another order flip a few codes."""
    interpreted.imitate(monkeypatch, target, choice)
    interpreted.fuse_up_to(monkeypatch, 64)
    levels = Level(32, 1), Level(32, 1), Level(64, 1, "expert"), Level(128, 1, "split")
    layout = Layout(levels, Level(64, 1), plain_stem=True)
    assert worst_block(monkeypatch, layout, Size(12, 4), "fp8") < 0.012


@triton.jit
def _narrowed(values, out, KIND: tl.constexpr, FP8: tl.constexpr, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(out + at, arithmetic.widen(arithmetic.narrow(tl.load(values + at), KIND, FP8)))


@pytest.mark.parametrize("kind", [tl.float16, tl.float8e4nv, tl.float8e4b8, "PyTorch on Apple"])
def test_every_half_rounds_to_the_nearest_e4m3(kind):
    values = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().nan_to_num()
    got = nearest_e4m3(values.clamp(-448, 448))
    if not isinstance(kind, str):
        _narrowed[(1,)](values, got.zero_(), kind, True, len(values))
    assert torch.equal(got, round_e4m3(values))


def test_fp16_saturates(monkeypatch):
    interpreted.imitate(monkeypatch, "sm_80")
    assert np.isfinite(engine_for(stand_in(TINY)).run(np.full((8, 8, 16), 1e6))).all()


def test_weights_beyond_fp16_are_refused(monkeypatch):
    interpreted.imitate(monkeypatch, "sm_80")
    model = stand_in(TINY)
    tensors = {**model.tensors, "blocks.0.w1": np.full((32, 128), 1e5, np.float32)}
    with pytest.raises(RelumeError, match=r"blocks\.0\.w1 .* torch backend"):
        engine_for(replace(model, tensors=tensors))


def test_a_whole_network_at_changing_sizes():
    model = stand_in(replace(SMALL, levels=(*SMALL.levels, Level(32, 1))))
    engine, reference = engine_for(model), create_engine(model, backend="torch", precision="float")
    assert (engine.backend, engine.device) == ("triton", "cpu")
    for shape in ((8, 24), (8, 24), (16, 8)):
        given = RNG.standard_normal((*shape, 16), np.float32)
        assert relative_rms(engine.run(given), reference.run(given)) < 1e-5


@triton.jit
def _input_channels(out, frame, width, height, key, switches):
    slots = tl.arange(0, 64)
    made = frame_input(frame, width, height, key, switches, slots % 8, slots // 8, slots < 64)
    tl.store(out + slots[:, None] * 16 + tl.arange(0, 16)[None, :], made)


def image(*channels):
    return torch.tensor(RNG.random((3, 5, *channels), np.float32))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"counter": 2**32 - 1, "style": 2, "tone": 0.3, "structure": 1.7},
        {"history": image(3), "auto_mask": True, "structure": 0.4, "skin": float("nan")},
        {"history": image(3), "confidence": image(), "auto_mask": True, "skin": 0.2},
        *[{"mask": image(3), "auto_mask": True, "skin": 0.6, "mask_blend": m} for m in range(4)],
    ],
)
def test_input_channels(options):
    inputs, got = FrameInputs(image(3), **options), torch.empty((8, 8, 16), dtype=torch.float16)
    _input_channels[(1,)](got, *frame_source(inputs))
    want = make_input(inputs, Size(8, 8))
    assert torch.equal(got[..., 3:].float(), want[..., 3:])
    np.testing.assert_allclose(got[..., :3], want[..., :3], rtol=1e-3, atol=2e-6)


@pytest.mark.parametrize(
    ("dtype", "channels"), [(np.uint8, 3), (np.uint16, 4), (np.float32, 3), (np.float32, 4)]
)
def test_pixel_kernels(monkeypatch, dtype, channels):
    interpreted.police(monkeypatch)

    def random(*shape):
        return RNG.random((13, 19, *shape), np.float32)

    frame = (random(channels) * np.iinfo(dtype).max).astype(dtype) if dtype != np.float32 else None
    if frame is None:
        frame = random(channels) * 3 - 1
        frame[0, :3, 0] = np.nan, np.inf, -np.inf
    motion, head = random(2) * 12 - 6, RNG.normal(0, 3, (16, 24, 4)).astype(np.float32)
    motion[0, 0], motion[5, 5], head[1, 1] = 1e30, -1e30, -1e4
    full = FrameInputs(random(3), random(3), random(), random(3))
    plain, trusted = FrameInputs(full.colour), replace(full, confidence=None)

    def sent(value):
        if isinstance(value, FrameInputs):
            return FrameInputs(**{name: sent(field) for name, field in vars(value).items()})
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    for step, *arguments in [
        ("to_colour", frame),
        ("reproject", random(3), motion),
        *[("blend_history", inputs, head, 1.3) for inputs in (full, plain, trusted)],
        *[("apply_edit", frame, inputs, random(3), 1.5) for inputs in (full, plain)],
    ]:
        want = getattr(PixelPasses(None), step)(*arguments)
        got = getattr(TritonPasses(None), step)(*map(sent, arguments)).numpy()
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, atol=1e-5 if got.dtype == np.float32 else 1)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (5, 2), (12, 17)])
def test_the_guided_filter(monkeypatch, shape, repeats):
    interpreted.police(monkeypatch)
    after, small, colour = (RNG.random((*s, 3), np.float32) for s in (shape, shape, (13, 19)))
    images = after - small, small, colour
    got = TritonPasses(None).enlarge_edit(*map(torch.tensor, images), repeats)
    np.testing.assert_allclose(got, PixelPasses(None).enlarge_edit(*images, repeats), atol=2e-4)


@pytest.mark.parametrize("widest", [256, 0])
def test_a_stream_of_tensors(monkeypatch, widest):
    interpreted.fuse_up_to(monkeypatch, widest)
    model, wide = replace(stand_in(TINY), precision="float"), scenery(24, 11)
    fast, reference = (Renderer(model, backend=b, threads=1) for b in ("triton", "torch"))
    options = {"controls": Controls(tone=0.5), "mask": RNG.random((11, 19), np.float32)}
    for shift, motion in enumerate([None, np.full((11, 19, 2), 0.7, np.float32), "estimate"]):
        frame = torch.tensor(wide[:, shift : shift + 19])
        fast.load_state_dict(fast.state_dict())
        with torch.device("meta"):  # a tensor that names no device would mix with no other
            got = fast.render(frame, motion=motion, **options)
        want = reference.render(frame, motion=motion, **options)
        np.testing.assert_allclose(got, want, atol=1)
        assert not torch.equal(got, frame)
    assert fast.frames_since_reset == 3


@triton.jit
def _addresses(level, head, columns, rows):
    x, y, inside = window_tokens(columns, rows, 0, 0)
    n = tl.arange(0, 32)
    arithmetic.write(level, y * columns + x, inside, n, 32, tl.full((64, 32), 0, tl.uint8))
    write_head(head, tl.full((64, 16), 0.0, tl.float32), x, y, inside, columns, 2)


def test_addresses_pass_two_to_the_31(monkeypatch):
    """The last program of a 16K launch, with its accesses noted and not made."""
    side, ends_at, memory = 16_384, [], torch.empty(4)

    def last_program(index):
        at = lambda _: TensorHandle(np.array([index], np.int32), tl.int32)  # noqa: E731
        monkeypatch.setattr(interpreter_builder, "create_get_program_id", at)

    def note(pointers, _values, mask, *_):
        ends_at.append(int(pointers.data[mask.data].max()) - memory.data_ptr())

    monkeypatch.setattr(interpreter_builder, "create_masked_store", note)
    last_program(side // 8 - 1)
    _addresses[(1,)](memory.view(torch.uint8), memory, side, side)
    assert ends_at == [side**2 * 32 - 1, ((2 * side) ** 2 * 4 - 1) * 4]

    def zeros(pointers, mask, *_):
        note(pointers, None, mask)
        return TensorHandle(np.zeros(pointers.data.shape, np.float32), tl.float32)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", zeros)
    last_program(2 * side**2 * 4 // 512 - 1)
    apply_edit[(1,)](memory, memory, memory, None, memory, 2 * side**2, 1.0, 4, 1, 512)
    assert ends_at[-1] == (2 * side**2 * 4 - 1) * 4
    assert min(ends_at) > 2**31


def test_the_buffers_of_a_4k_frame():
    plan = make_plan(NVIDIA_71, Size(3840, 2176))
    planned = Buffers(plan, TESTED["sm_90"], "fp8", torch.device("meta"))
    held = *planned.levels[:2], planned.head, planned.inner, planned.spare
    assert sum(tensor.untyped_storage().nbytes() for tensor in held) < 420e6
