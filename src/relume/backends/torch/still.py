"""The still model in PyTorch: a small convolutional U-Net on frozen DINOv2 features.

Seeing shape is the hard part of the edit, and DINOv2 (Oquab et al., 2023) already does. Images are
[B, 3, H, W] in 0..1. Needs the `still` extra.
"""

import logging
import os
from typing import Any

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relume.arrays import LUMA
from relume.backends.base import FP32_RATE, FrameInputs, RenderEngine
from relume.backends.passes import PixelPasses
from relume.backends.torch.device import DeviceContext
from relume.backends.torch.engine import TensorPasses
from relume.errors import RelumeError, first_line
from relume.geometry import Size
from relume.models.still.model import (
    BACKBONE_TAPS,
    COEFFICIENTS,
    DEFAULT_GAIN,
    HINT_LEVEL,
    PATCH,
    WIDTHS,
    StillModel,
    working_size,
)
from relume.resample import reweighted

_TOE = 0.02  # the gain acts on the level plus this, so that it is defined in the blacks
_EXAMPLES = {"dinov2": "facebook/dinov2-small", "resnet": "microsoft/resnet-50"}
# The shipped head fits these very weights, whatever is later published under their name.
_REVISIONS = {"facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
# Bytes beside the weights: for each pixel of the frame, and of the working size.
_FRAME_BYTES, _WORKING_BYTES = 200, 250
_log = logging.getLogger("relume")


def load_pretrained(name: str, kind: str) -> Any:
    """A frozen model from the Hugging Face Hub or a folder, whose `model_type` is `kind`.

    Only safetensors are read, and no code that comes with a model is run.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    def load(*, offline: bool) -> Any:
        source = {"revision": _REVISIONS.get(name, "main"), "local_files_only": offline}
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **source)
        if config.model_type != kind:
            raise RelumeError(f"{name} is not a {kind} model. Name one, such as {_EXAMPLES[kind]}.")
        return transformers.AutoModel.from_pretrained(
            name, config=config, use_safetensors=True, trust_remote_code=False, **source
        )

    try:
        try:
            model = load(offline=True)
        except OSError:
            if os.path.isabs(name) or os.path.isdir(name):  # noqa: PTH112, PTH117
                raise
            _log.warning("Downloading %s from Hugging Face. This is done once.", name)
            model = load(offline=False)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise RelumeError(
            f"Cannot load {name} ({first_line(error)}). Connect to the Hugging Face Hub "
            "once, or give the path of a folder that holds the model."
        ) from error
    return model.eval().requires_grad_(False)


def resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    shrinks = size[0] < images.shape[2] or size[1] < images.shape[3]
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)


class Backbone(nn.Module):
    """From images of a working size to features [B, width, H / PATCH, W / PATCH]."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = load_pretrained(name, "dinov2")
        self.width: int = BACKBONE_TAPS * self.model.config.hidden_size

    def forward(self, colour: Tensor) -> Tensor:
        rows, columns = colour.shape[2] // PATCH, colour.shape[3] // PATCH
        side = self.model.config.patch_size
        seen = (resized(colour, (rows * side, columns * side)) - 0.45) / 0.226
        states = self.model(seen, output_hidden_states=True).hidden_states
        chosen = (
            states[(len(states) - 1) * (n + 1) // BACKBONE_TAPS][:, 1:]
            for n in range(BACKBONE_TAPS)
        )
        tokens = torch.cat([F.layer_norm(state, state.shape[-1:]) for state in chosen], -1)
        return tokens.unflatten(1, (rows, columns)).permute(0, 3, 1, 2)


class Convolution(nn.Module):
    """Its weight is stored as a matrix, which is what Muon takes, and is channels-last as is."""

    def __init__(self, inputs: int, outputs: int, side: int, stride: int = 1, gain: float = 1.0):
        super().__init__()
        fan_in = side * side * inputs
        self.weight = nn.Parameter(torch.randn(outputs, fan_in) * gain * fan_in**-0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self._side, self._stride = side, stride

    def forward(self, x: Tensor) -> Tensor:
        kernel = self.weight.unflatten(1, (self._side, self._side, -1)).permute(0, 3, 1, 2)
        return F.conv2d(x, kernel, self.bias, self._stride, (self._side - self._stride) // 2)


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            Convolution(width, width, 3), nn.ReLU(), Convolution(width, width, 3, gain=0.2)
        )

    def forward(self, x: Tensor) -> Tensor:
        first, activation, second = self
        return x + second(activation(first(x)))


class Head(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        fine, coarse = WIDTHS[:-1], WIDTHS[1:]
        stems = [Convolution(3, WIDTHS[0], 4, 4)]
        stems += [Convolution(a, b, 2, 2) for a, b in zip(fine, coarse, strict=True)]
        self.encoder = nn.ModuleList(
            nn.Sequential(stem, Residual(width)) for stem, width in zip(stems, WIDTHS, strict=True)
        )
        self.hint = Convolution(features, WIDTHS[HINT_LEVEL], 1, gain=0.5)
        self.bottleneck = nn.Sequential(Residual(WIDTHS[-1]), Residual(WIDTHS[-1]))
        self.up = nn.ModuleList(
            Convolution(b, a, 1, gain=0.5) for a, b in zip(fine, coarse, strict=True)
        )
        self.decoder = nn.ModuleList(Residual(width) for width in fine)
        self.out = Convolution(WIDTHS[0], COEFFICIENTS, 1, gain=0.0)
        self.solid = Convolution(WIDTHS[0], 1, 1, gain=0.0)

    def forward(self, colour: Tensor, hint: Tensor) -> list[Tensor]:
        """The edit's coefficients, then the decoder's levels from the finest on.

        After the edit's own channels comes the logit that a pixel is a surface, and not sky or HUD.
        `hint` is what `self.hint` makes of the backbone's features.
        """
        x, skips = ((colour + 0.05).log() + 1).contiguous(memory_format=torch.channels_last), []
        for level, stage in enumerate(self.encoder):
            x = stage(x)
            if level == HINT_LEVEL:
                x = x + resized(hint, x.shape[2:])
            skips.append(x)
        levels = [self.bottleneck(skips.pop())]
        for up, block, skip in reversed(list(zip(self.up, self.decoder, skips, strict=True))):
            levels.insert(0, block(skip + resized(up(levels[0]), skip.shape[2:])))
        return [torch.cat([self.out(levels[0]), 4 * self.solid(levels[0])], 1), *levels]


def edit_of(coefficients: Tensor, colour: Tensor) -> Tensor:
    """The edit of `colour`, which may have any size: a gain, and light added on top.

    As in a guided filter (He et al., 2010), the gain is locally linear in the image's detail,
    so it steps where the image has an edge.
    """
    size, logarithm = colour.shape[2:], (colour + 0.05).log()
    gain, slope, added = resized(coefficients[:, :COEFFICIENTS].contiguous(), size).split(3, 1)
    detail = logarithm - resized(resized(logarithm, coefficients.shape[2:]), size)
    gain = 0.2 * gain + 0.2 * (slope * detail).sum(1, keepdim=True)
    return gain * (colour + _TOE) + 0.02 * added


def deepened(colour: Tensor, edit: Tensor, gain: float) -> Tensor:
    """`colour` with a stronger edit: the factor by which it changes a level is raised to a power.

    For shadow that is `gain`, so it never reaches black. For added light it is half of that, since
    more would wash the image out.
    """
    ratio = (1 + edit / (colour + _TOE)).clamp(min=0.1)
    return (colour + _TOE) * ratio ** torch.where(ratio < 1, gain, gain / 2) - _TOE


def solid_of(coefficients: Tensor, colour: Tensor) -> Tensor:
    """[B, 1, H, W]: how likely each pixel of `colour` is a surface, and not sky or HUD."""
    return resized(coefficients[:, COEFFICIENTS:].contiguous(), colour.shape[2:]).sigmoid()


def _luma(images: Tensor) -> Tensor:
    red, green, blue = LUMA.tolist()
    return red * images[:, :1] + green * images[:, 1:2] + blue * images[:, 2:]


def _smoothstep(x: Tensor, low: float, high: float) -> Tensor:
    t = ((x - low) / (high - low)).clamp(0, 1)
    return t * t * (3 - 2 * t)


def _blurred(images: Tensor, weights: dict[int, float]) -> Tensor:
    """A sum of Gaussian blurs, from each one's weight by its sigma in pixels of the working size.

    They are so wide that they are taken at a quarter of that size, as two matrix products each.
    """
    width, height = working_size(Size(images.shape[3], images.shape[2]))
    small = F.avg_pool2d(resized(images, (height, width)), 4)

    def gaussian(axis: int, sigma: float) -> Tensor:
        at = torch.arange(small.shape[axis], dtype=small.dtype, device=small.device)
        return (-0.5 * ((at[:, None] - at) / (sigma / 4)).square()).softmax(1)

    total = torch.zeros_like(small)
    for sigma, weight in weights.items():
        total = total + weight * gaussian(2, sigma) @ small @ gaussian(3, sigma).T
    return resized(total, images.shape[2:])


def with_lamplight(frame: Tensor, edited: Tensor, solid: Tensor) -> Tensor:
    """`edited`, where what is seen to glow in `frame`, such as a lamp, lights its surroundings.

    This is in closed form, since the head learns so rare an effect only faintly. `solid` is
    [B, 1, H, W], and 0 for sky and HUD, which give no light. A level's square stands for its light.
    """
    peak, linear = frame.amax(1, keepdim=True), frame.square()
    # What is blown out must not turn grey.
    edited = edited - (edited - frame).clamp(max=0) * _smoothstep(peak, 0.82, 1)
    # A bright surface is more likely a lamp, and not merely lit, where all around it is dark.
    dark = 1 - _smoothstep(_blurred(_luma(frame), {90: 1}), 0.3, 0.55)
    glowing = _smoothstep(peak, 0.75, 0.97) * solid
    emitted = linear * linear / (peak * peak + 1e-3) * glowing * (0.1 + 0.9 * dark)
    light = _blurred(emitted, {10: 2.5, 28: 3.5, 70: 4})
    light = light / (1 + 2 * light.amax(1, keepdim=True))
    luminance = _luma(linear)
    albedo = 0.125 * (linear + luminance) / (_blurred(luminance, {16: 1}) + 0.04)
    # Large sources get less of a halo, or it would veil them.
    halo = emitted / (1 + 10 * _blurred(emitted.amax(1, keepdim=True), {30: 1}))
    added = 1.5 * light * albedo.clamp(max=0.6) + _blurred(halo, {5: 0.3, 16: 0.3, 45: 0.15})
    lit = edited.clamp(0, 1).square()
    lit = lit + (1 - lit) * (1 - (-added * (1 - glowing)).exp())
    return lit.clamp(min=1e-16).sqrt()  # whose gradient would be infinite at black


class StillNetwork(nn.Module):
    """From images of any size to their edits, [B, 3, H, W]."""

    def __init__(self, backbone: str, credits: str, gain: float = DEFAULT_GAIN) -> None:
        """`backbone` is a DINOv2 model: a Hugging Face name or a folder."""
        super().__init__()
        self.backbone_name, self.credits, self.gain = backbone, credits, gain
        self.backbone = Backbone(backbone)
        self.head = Head(self.backbone.width)

    @classmethod
    def from_model(cls, model: StillModel) -> "StillNetwork":
        model.check_runnable()
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
            network = cls(model.backbone, model.credits, model.gain)
        if network.backbone.width != model.features:
            raise RelumeError(
                f"{model.name} reads {model.features} features, and {model.backbone} gives "
                f"{network.backbone.width}. Restore the backbone that it was trained on."
            )
        network.head.load_state_dict({k: torch.tensor(v) for k, v in model.tensors.items()})
        return network

    def to_model(self, name: str = "teacher") -> StillModel:
        """With the head in half precision."""
        tensors = {key: value.half().cpu().numpy() for key, value in self.head.state_dict().items()}
        return StillModel(name, self.backbone_name, tensors, self.credits, self.gain)

    @property
    def device(self) -> torch.device:
        return self.head.out.weight.device

    def coefficients(self, colour: Tensor, features: Tensor) -> Tensor:
        """For images of a working size, and the backbone's features of them."""
        return self.head(colour, self.head.hint(features))[0]

    def forward(self, colour: Tensor) -> Tensor:
        width, height = working_size(Size(colour.shape[3], colour.shape[2]))
        seen = resized(colour, (height, width))
        coefficients = self.coefficients(seen, self.backbone(seen))
        edited = deepened(colour, edit_of(coefficients, colour), self.gain)
        return with_lamplight(colour, edited, solid_of(coefficients, colour)) - colour


class StillEngine(RenderEngine):
    backend, precision = "torch", "float"
    uses_history, works_at_full_size = False, True  # it shrinks the frame by itself

    def __init__(self, model: StillModel, threads: int, device: str) -> None:
        self.device, self.threads, self._model = device, threads, model
        self.context = context = DeviceContext(device, threads)
        with context.working(f"the weights of {model.name}"):
            self.network = StillNetwork.from_model(model).to(context.device)

    def passes(self, *, checked: bool) -> PixelPasses:
        return TensorPasses(self)  # type: ignore[arg-type]  # only its `head` needs a U-Net

    def predict(self, passes: PixelPasses, inputs: FrameInputs) -> Tensor:
        """The network has no inputs for tone and structure, so they weigh two bands of its edit."""
        colour: Any = inputs.colour
        edit = self.network(colour.permute(2, 0, 1)[None].contiguous())
        edit = edit[0].permute(1, 2, 0).contiguous()
        tone: Any = inputs.tone
        structure: Any = inputs.structure
        if inputs.mask is None and tone == structure:
            return edit.mul_(tone).add_(colour).clamp_(0, 1)
        if inputs.mask is not None:
            tone, structure = tone * inputs.mask[..., 1:2], structure * inputs.mask[..., 2:]
        broad = reweighted(edit.clone(), detail=0, colour=1, repeats=False)
        return edit.sub_(broad).mul_(structure).add_(broad.mul_(tone)).add_(colour).clamp_(0, 1)

    def macs(self, size: Size) -> int:
        return self._model.macs(size)

    @property
    def mac_rate(self) -> float:
        return FP32_RATE * self.threads if self.device == "cpu" else super().mac_rate

    def peak_bytes(self, size: Size, *, history: bool) -> int:
        weights = sum(parameter.nbytes for parameter in self.network.parameters())
        return weights + _FRAME_BYTES * size.area + _WORKING_BYTES * working_size(size).area
