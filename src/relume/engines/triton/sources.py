"""What the first block reads: whole lanes, or a frame to make them from."""

from typing import Any, NamedTuple, cast

from torch import Tensor

from relume.engines.base import FrameInputs


class Frame(NamedTuple):
    """A kernel's argument. `colour` stands in for a picture that is missing, and is not read."""

    colour: Tensor
    history: Tensor
    confidence: Tensor
    mask: Tensor
    style: float
    tone: float
    structure: float
    skin: float


class Source(NamedTuple):
    """The integers are kept out of `Frame`: Triton would compile anew for some of their values."""

    values: Frame | Tensor | None
    width: int = 0
    height: int = 0
    key: int = 0  # the noise's, as a signed number, so that it is always 32 bits wide
    switches: int = 0  # 1 history, 2 confidence, 4 mask; 8 times the automatic mask's blend, or 0


def frame_source(inputs: FrameInputs) -> Source:
    """The pictures of `inputs` are contiguous float32 tensors on the device."""
    optional: list[Any] = [inputs.history, inputs.confidence, inputs.mask]
    switches = sum(1 << i for i, picture in enumerate(optional) if picture is not None)
    if inputs.auto_mask:
        switches += 8 * (1 if inputs.mask is None else inputs.mask_blend)
    colour = cast(Tensor, inputs.colour)
    history, confidence, mask = (colour if picture is None else picture for picture in optional)
    skin = inputs.skin if inputs.skin >= 0 else inputs.structure
    strengths = map(float, (inputs.style / 128, inputs.tone, inputs.structure, skin))
    key = ((inputs.counter * 0x9E3779B9 ^ 0x243F6A88) + 2**31) % 2**32 - 2**31
    return Source(Frame(colour, history, confidence, mask, *strengths), *inputs.size, key, switches)
