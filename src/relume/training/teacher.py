"""The teacher: a small convolutional U-Net that reads light off frozen DINOv2 features.

Seeing shape is the hard part of the edit, and DINOv2 (Oquab et al., 2023) already does. Pictures
are [B, 3, H, W] in 0..1.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relume.errors import RelumeError
from relume.files import atomic_write
from relume.models import store
from relume.models.base import match_shapes
from relume.training.features import pretrained

FORMAT, VERSION = "relume-teacher", 1
PATCH = 24  # pixels to one of DINOv2's patches. It sees the picture shrunk to 14 of them
UNIT = 96  # working sizes are multiples of this, which patches and every level divide
_WIDTHS = (32, 64, 96, 96)  # at 1/4, 1/8, 1/16 and 1/32 of the working size
_DEPTHS = 4  # evenly spaced layers of DINOv2 that are read
_TOE = 0.02  # the gain acts on the level plus this, so that it is defined in the blacks


def resized(pictures: Tensor, size: tuple[int, ...]) -> Tensor:
    shrinks = size[0] < pictures.shape[2] or size[1] < pictures.shape[3]
    return F.interpolate(pictures, size, mode="bilinear", antialias=shrinks)


def working_size(height: float, width: float) -> tuple[int, int]:
    return UNIT * max(1, round(height / UNIT)), UNIT * max(1, round(width / UNIT))


class Backbone(nn.Module):
    """From pictures of a working size to features [B, width, H / PATCH, W / PATCH]."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = pretrained(name, "dinov2")
        self.width: int = _DEPTHS * self.model.config.hidden_size

    def forward(self, colour: Tensor) -> Tensor:
        rows, columns = colour.shape[2] // PATCH, colour.shape[3] // PATCH
        side = self.model.config.patch_size
        seen = (resized(colour, (rows * side, columns * side)) - 0.45) / 0.226
        states = self.model(seen, output_hidden_states=True).hidden_states
        chosen = (states[(len(states) - 1) * (n + 1) // _DEPTHS][:, 1:] for n in range(_DEPTHS))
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
        return x + super().forward(x)


class Head(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        fine, coarse = _WIDTHS[:-1], _WIDTHS[1:]
        stems = [Convolution(3, _WIDTHS[0], 4, 4)]
        stems += [Convolution(a, b, 2, 2) for a, b in zip(fine, coarse, strict=True)]
        self.encoder = nn.ModuleList(
            nn.Sequential(stem, Residual(width)) for stem, width in zip(stems, _WIDTHS, strict=True)
        )
        self.hint = Convolution(features, _WIDTHS[2], 1, gain=0.5)
        self.bottleneck = nn.Sequential(Residual(_WIDTHS[-1]), Residual(_WIDTHS[-1]))
        self.up = nn.ModuleList(
            Convolution(b, a, 1, gain=0.5) for a, b in zip(fine, coarse, strict=True)
        )
        self.decoder = nn.ModuleList(Residual(width) for width in fine)
        self.out = Convolution(_WIDTHS[0], 9, 1, gain=0.0)

    def forward(self, colour: Tensor, hint: Tensor) -> list[Tensor]:
        """The edit's coefficients, then the decoder's levels from the finest on.

        `hint` is what `self.hint` makes of the backbone's features.
        """
        x, skips = ((colour + 0.05).log() + 1).contiguous(memory_format=torch.channels_last), []
        for level, stage in enumerate(self.encoder):
            x = stage(x)
            if level == 2:
                x = x + resized(hint, x.shape[2:])
            skips.append(x)
        levels = [self.bottleneck(skips.pop())]
        for up, block, skip in reversed(list(zip(self.up, self.decoder, skips, strict=True))):
            levels.insert(0, block(skip + resized(up(levels[0]), skip.shape[2:])))
        return [self.out(levels[0]), *levels]


def edit_of(coefficients: Tensor, colour: Tensor) -> Tensor:
    """The edit of `colour`, which may have any size: a gain, and light added on top.

    As in a guided filter (He et al., 2010), the gain is locally linear in the picture's detail,
    so it steps where the picture has an edge.
    """
    size, logarithm = colour.shape[2:], (colour + 0.05).log()
    gain, slope, added = resized(coefficients.contiguous(), size).split(3, 1)
    detail = logarithm - resized(resized(logarithm, coefficients.shape[2:]), size)
    gain = 0.2 * gain + 0.2 * (slope * detail).sum(1, keepdim=True)
    return gain * (colour + _TOE) + 0.02 * added


class Teacher(nn.Module):
    def __init__(self, backbone: str, credits: str) -> None:
        """`backbone` is a DINOv2 model: a Hugging Face name or a folder."""
        super().__init__()
        self.backbone_name, self.credits = backbone, credits
        self.backbone = Backbone(backbone)
        self.head = Head(self.backbone.width)

    @property
    def device(self) -> torch.device:
        return self.head.out.weight.device

    def coefficients(self, colour: Tensor, features: Tensor) -> Tensor:
        """For pictures of a working size, and the backbone's features of them."""
        return self.head(colour, self.head.hint(features))[0]

    def save(self, path: Path) -> None:
        metadata = {"format": FORMAT, "version": str(VERSION)}
        metadata |= {"backbone": self.backbone_name, "credits": self.credits}
        tensors = {key: value.half().cpu().numpy() for key, value in self.head.state_dict().items()}
        with atomic_write(path) as partial:
            partial.write_bytes(store.serialise(tensors, metadata))

    @classmethod
    def load(cls, path: Path) -> "Teacher":
        try:
            with store.opened(path) as file, store.decoding(file.metadata() or {}, VERSION):
                if (metadata := file.metadata())["format"] != FORMAT:
                    raise RelumeError("It holds another kind of model.")
                teacher = cls(metadata["backbone"], metadata["credits"])
                wanted, keys = teacher.head.state_dict(), file.keys()
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in keys}
                match_shapes({key: tuple(value.shape) for key, value in wanted.items()}, shapes)
                teacher.head.load_state_dict({k: torch.tensor(file.get_tensor(k)) for k in keys})
        except (OSError, RelumeError) as error:
            raise RelumeError(
                f"Cannot load the teacher {path}. {error} Give one that `relume teach` wrote."
            ) from error
        return teacher
