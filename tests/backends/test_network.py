import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL

from relume import RelumeError
from relume.backends.torch.renderer import Network, bounded_exp, cubic
from relume.geometry import Size
from relume.models.renderer.layout import (
    GLOBAL_EXP,
    NVIDIA_31,
    NVIDIA_71,
    WINDOW_EXP,
    Layout,
    Level,
)
from relume.models.renderer.model import stand_in
from relume.models.renderer.plan import (
    blocks_of,
    level_grids,
    make_plan,
    padded_size,
    parameter_shapes,
)


@pytest.mark.parametrize(
    ("frame", "field", "level_4", "level_5"),
    [
        ((1, 1), (320, 320), (12, 12), (8, 8)),
        ((33, 33), (320, 320), (12, 12), (8, 8)),
        ((64, 48), (336, 320), (12, 12), (8, 8)),
        ((333, 517), (384, 640), (12, 20), (8, 12)),
        ((512, 512), (576, 512), (20, 16), (12, 8)),
        ((513, 377), (640, 384), (20, 12), (12, 8)),
        ((644, 768), (768, 768), (24, 24), (12, 12)),
        ((720, 1280), (832, 1280), (28, 40), (16, 20)),
        ((1279, 721), (1280, 768), (40, 24), (20, 12)),
        ((1280, 720), (1344, 768), (44, 24), (24, 12)),
        ((1920, 1080), (1920, 1152), (60, 36), (32, 20)),
        ((3840, 2160), (3840, 2176), (120, 68), (60, 36)),
    ],
)
def test_nvidia_geometry(frame, field, level_4, level_5):
    assert padded_size(NVIDIA_71, Size(*frame)) == field
    assert level_grids(NVIDIA_71, Size(*field))[-2:] == (level_4, level_5)


@pytest.mark.parametrize(
    ("layout", "count", "macs", "parameters"),
    [(NVIDIA_71, 71, 510_352_424_960, 145_755_123), (NVIDIA_31, 31, 277_631_467_520, 113_342_375)],
)
def test_published_totals(layout, count, macs, parameters):
    plan = make_plan(layout, Size(1920, 1152))
    assert (len(plan.blocks), plan.macs()) == (count, macs)
    unused = 9  # eight scalars that nothing reads, and the blend scale
    assert sum(map(math.prod, parameter_shapes(layout).values())) + unused == parameters


def test_skips_and_phases():
    blocks = blocks_of(NVIDIA_71)
    skips = {b.index: b.skip for b in blocks if b.skip is not None}
    assert skips == {39: 30, 48: 22, 56: 14, 62: 8, 66: 4, 70: 0}
    assert [blocks[i].phase for i in (14, 40, 48, 56, 61, 62, 66, 70)] == [1, 0, 0, 2, 3, 0, 0, 1]


def test_activation_and_exponentials():
    got = cubic(torch.tensor([-5.0, -4, -2, -1, 0.5, 1, 2, 4, 8])).tolist()
    want = [0, 0, -0.447266, -0.50293, 0.552246, 1.286133, 3.130859, 7.15625, 14.3125]
    assert got == pytest.approx(want, abs=1e-3)
    ends = torch.tensor([-100.0, 100])
    assert bounded_exp(ends, WINDOW_EXP).tolist() == pytest.approx([2**-14, 2 ** (583 / 32 - 15)])
    assert bounded_exp(ends, GLOBAL_EXP).log2().tolist() == pytest.approx(
        [450 / 64 - 15, 1001 / 64 - 15]
    )


@pytest.mark.parametrize("precision", ["float", "fp8"])
def test_every_parameter_gets_a_gradient(precision):
    torch.manual_seed(0)
    network = Network.from_model(stand_in(SMALL), precision)
    network(torch.randn(2, 32, 48, 16)).square().mean().backward()
    for name, parameter in network.named_parameters():
        assert 0 < parameter.grad.norm() < math.inf, name


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Level(48, 1), "multiple of 32"),
        (lambda: Level(96, 1, "split"), "multiple of 64"),
        (lambda: Level(32, 0), "depth"),
        (lambda: Layout((), Level(32, 1)), "levels"),
        (lambda: Layout((Level(32, 1),), Level(32, 1), patch=3), "patch"),
        (lambda: Layout((Level(32, 1),), Level(32, 1), patch=2, field=12), "multiple of 8"),
        (
            lambda: Layout((Level(32, 1), Level(64, 1)), Level(32, 1), plain_stem=True),
            "equal width",
        ),
    ],
)
def test_invalid_layouts(make, cause):
    with pytest.raises(RelumeError, match=cause):
        make()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(
    st.sampled_from(["levels", "core", "patch", "plain_stem", "field", "width", "depth", "ffn"]),
    JSON,
)
@pytest.mark.slow
def test_any_layout_data_is_usable_or_refused(key, value):
    data = SMALL.to_dict()
    (data if key in data else data["core"])[key] = value
    try:
        layout = Layout.from_dict(data)
    except RelumeError as error:
        assert "Invalid layout" in str(error)
    else:
        assert make_plan(layout, padded_size(layout, Size(5, 7))).macs() > 0
