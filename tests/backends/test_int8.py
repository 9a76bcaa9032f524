"""Precision int8, against float and against its own rule worked out in PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import FIXTURES, LAYOUTS, relative_rms, small_model

import relume
from relume.backends.cpu import _kernels
from relume.backends.torch.renderer import Network
from relume.geometry import Size
from relume.models.renderer.model import stand_in
from relume.models.renderer.plan import make_plan

SETS = [isa.name for isa in _kernels.usable_instruction_sets() if _kernels.int8_twin(isa)]
NET_INPUT = np.random.default_rng(0).normal(0, 0.5, (40, 72, 16)).astype(np.float32)
each_set = pytest.mark.parametrize("isa", SETS, indirect=True)


def float_model(layout):
    return replace(stand_in(LAYOUTS[layout]), precision="float")


def rounded(values, axis, greatest):
    scale = values.abs().amax(axis, keepdim=True).clamp(min=2**-60) / greatest
    return (values / scale).round() * scale


class Int8Gemms(torch.overrides.TorchFunctionMode):
    def __init__(self, network, greatest):
        names, self.greatest = ("w1", "w2", "qkv", "projection"), greatest
        self.matrices = {id(p) for name, p in network.named_parameters() if name.endswith(names)}

    def __torch_function__(self, function, types, arguments=(), options=None):
        if "matmul" in function.__name__ and id(arguments[1]) in self.matrices:
            x = torch.cat([rounded(part, -1, 127) for part in arguments[0].split(128, -1)], -1)
            arguments = x, rounded(arguments[1], 0, self.greatest)
        return function(*arguments, **options or {})


@each_set
@pytest.mark.parametrize("layout", ["one-level", "odd"])
def test_a_block_follows_the_rule(isa, layout):
    """Only one block, and the median, since a rounding that flips spreads through its window."""
    model = float_model(layout)
    engine = relume.create_engine(model, precision="int8")
    step = Network.from_model(model, "float").steps[0]
    with torch.no_grad(), Int8Gemms(step, engine.isa.byte_weight):
        want = step(torch.tensor(NET_INPUT)[None])[0][0].numpy()
    buffers = engine.make_buffers(make_plan(model.layout, Size(72, 40)))
    engine.run_block(step.block, buffers, NET_INPUT, None, None)
    level = buffers.levels[0]
    got = level.reshape(*level.shape[:3], 4, 4).transpose(0, 3, 1, 4, 2).reshape(want.shape)
    assert np.median(abs(got - want)) < 1e-5  # float is a few thousandths away


@each_set
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_near_float_on_any_threads(isa, layout):
    model = float_model(layout)
    one, many = (
        relume.create_engine(model, precision="int8", threads=n).run(NET_INPUT) for n in (1, 9)
    )
    assert np.array_equal(one, many)
    assert relative_rms(one, relume.create_engine(model).run(NET_INPUT)) < 0.05


@each_set
def test_the_default_model_stays_45_decibels_from_float(isa, caplog):
    frame = np.asarray(Image.open(FIXTURES / "held-out-input.png").convert("RGB")) / np.float32(255)
    got, want = (relume.Renderer(precision=name).render(frame) for name in ("int8", "float"))
    assert 0 < np.mean((got - want) ** 2) < 10**-4.5
    warnings = ["slower than float" in message for message in caplog.messages]
    assert warnings == ([True] if isa == "amxbf16" else [])


def test_what_cannot_have_it_is_refused(monkeypatch):
    with pytest.raises(relume.RelumeError, match="trained for fp8"):
        relume.create_engine(stand_in(LAYOUTS["one-level"]), precision="int8")
    with pytest.raises(relume.RelumeError, match="native backend"):
        relume.create_engine(small_model(), precision="int8", backend="torch")
    monkeypatch.setenv("RELUME_ISA", "portable")
    with pytest.raises(relume.RelumeError, match="needs AVX2"):
        relume.create_engine(small_model(), precision="int8")
