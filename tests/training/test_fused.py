"""The training kernels against PyTorch's own gradients."""

import numpy as np
import pytest
import torch

from relume.backends.cpu import _kernels
from relume.backends.torch.device import using_threads
from relume.backends.torch.renderer import BlockModule, Network
from relume.models.renderer.layout import NVIDIA_31, Layout, Level
from relume.training import fused
from relume.training.fused import _renderer_backward, native

LAYOUT = Layout((Level(32, 2), Level(96, 2)), Level(64, 1), patch=2)
SETS = [option.name for option in _kernels.usable_instruction_sets()]


def gradients(module, inputs):
    """With priors and scales so large that some scores pass both ends of the exponential."""
    torch.manual_seed(0)
    network = Network(LAYOUT, module=module)
    for name, parameter in network.named_parameters():
        spread = 3 if "prior" in name or "head_scale" in name else 0.7
        fan = parameter.shape[0] if parameter.ndim == 2 else 1
        parameter.data.normal_(0, spread * fan**-0.5)
    pull = torch.randn(*inputs.shape[:3], 4)
    inputs = inputs.clone().requires_grad_()
    head = network(inputs)
    (head * pull).sum().backward()
    found = {name: parameter.grad for name, parameter in network.named_parameters()}
    return found | {"head": head.detach(), "lanes": inputs.grad}


@pytest.fixture(scope="module")
def inputs():
    """Grids that fill neither their last window nor their last tile, and some all but empty."""
    inputs = torch.randn(3, 56, 72, 16, generator=torch.Generator().manual_seed(1))
    inputs[0, :6] *= 1e-3
    return inputs


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", SETS)
@pytest.mark.slow
def test_output_and_every_gradient_match(inputs, name, threads, monkeypatch):
    monkeypatch.setenv("RELUME_ISA", name)
    with using_threads(threads):
        got = gradients(native.FusedBlock, inputs)
    with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in name):
        rounded = gradients(BlockModule, inputs)
    wanted = gradients(BlockModule, inputs)
    worst = {}  # BF16 kernels may err as much as PyTorch's BF16 does on that kind of parameter
    for key, value in wanted.items():
        kind = key.split(".")[-1]
        worst[kind] = max(worst.get(kind, 0), (rounded[key] - value).norm() / value.norm())
    for key, value in wanted.items():
        assert (got[key] - value).norm() < (2e-3 + worst[key.split(".")[-1]]) * value.norm(), key


def test_other_kinds_of_ffn_are_left_to_pytorch():
    assert fused.covers(LAYOUT)
    assert not fused.covers(NVIDIA_31)


def test_wrong_shapes_never_reach_the_kernels():
    x = np.zeros((1, 4, 4, 64), np.float32)
    narrow = [np.zeros(shape, np.float32) for shape in ((4, 32, 32), (1, 128, 32), 32)]
    with pytest.raises(ValueError, match="inner matrix"):
        _renderer_backward.run("portable", x, x.copy(), narrow, 0, 0, 0, 1, None, [], [])
