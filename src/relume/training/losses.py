"""The terms of the renderer's loss that need no other network. Images are [B, H, W, C]."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from relume.arrays import LUMA

_HUD_WEIGHT = 4.0


def _constant(values: Iterable[float], like: Tensor) -> Tensor:
    """`like.new_tensor(values)` without an upload, which a CUDA graph could not hold."""
    return torch.stack([like.new_full((), value) for value in values])


def charbonnier(error: Tensor, knee: float) -> Tensor:
    """Quadratic below `knee`, and linear above (Charbonnier et al., 1994)."""
    return (error.square() + knee**2).sqrt() - knee


def _avg_pool(image: Tensor, factor: int) -> Tensor:
    if factor == 1:
        return image
    return F.avg_pool2d(image.permute(0, 3, 1, 2), factor).permute(0, 2, 3, 1)


def reconstruction(error: Tensor, hud: Tensor, fidelity: Tensor) -> Tensor:
    """The error itself, and its gradients in three bands."""
    # A wide knee makes the model draw the mean of uncertain shadows; the median is often none.
    total = (1.5 * fidelity * charbonnier(error, 0.04)).mean()
    total = total + _HUD_WEIGHT * ((hud > 0.5) * charbonnier(error, 0.01)).mean()
    for factor, weight, knee in ((1, 0.8, 0.004), (4, 0.5, 0.02), (8, 0.3, 0.02)):
        band = _avg_pool(error, factor)
        for axis in (1, 2):
            total = total + weight * (fidelity * charbonnier(band.diff(dim=axis), knee)).mean()
    return total


def light(error: Tensor, fidelity: Tensor) -> Tensor:
    """Each crop's root mean square error, and that of its gradients in two broad bands.

    Deep shadows are rare and unsure, so any loss that forgives large errors leaves them faint.
    """
    bands = [_avg_pool(error, factor).diff(dim=axis) for factor in (4, 8) for axis in (1, 2)]
    squares = torch.stack([part.square().mean((1, 2, 3)) for part in (error, *bands)])
    return (fidelity.flatten() * ((squares + 0.01**2).sqrt() - 0.01)).sum(0).mean()


def _gaussian(side: int, sigma: float, like: Tensor) -> Tensor:
    """The matrix that blurs one axis."""
    places = torch.arange(side, device=like.device, dtype=like.dtype)
    return ((places[:, None] - places) / sigma).square().mul(-0.5).softmax(1)


def traced(edit: Tensor, wanted: Tensor) -> Tensor:
    """How little each square crop's shading correlates with that of path tracing's edit, `wanted`.

    The shapes count and their strength does not. A crop whose `wanted` is flat adds nothing.
    """

    def shading(image: Tensor) -> Tensor:
        grey = (_avg_pool(image, 2) * _constant(LUMA.tolist(), image)).sum(-1)
        fine, broad = (_gaussian(grey.shape[1], sigma, grey) for sigma in (0.7, 8.0))
        band = fine @ grey @ fine.T - broad @ grey @ broad.T
        return band / (band.square().mean((1, 2), keepdim=True) + 0.004**2).sqrt()

    ours, theirs = shading(edit), shading(wanted)
    return (theirs * (theirs - ours)).mean()


def steadiness(output: Tensor, history: Tensor, drift: Tensor, confidence: Tensor) -> Tensor:
    """The change from the history, wherever the target's own `drift` shows that it is right."""
    right = confidence * torch.exp(-drift.abs().mean(-1, keepdim=True) / 0.02)
    return (right * charbonnier(output - history - drift, 0.004)).mean()


def grid(edit: Tensor) -> Tensor:
    """How far the edit's steps across the borders of tokens exceed those within them."""
    total = edit.new_zeros(())
    for axis in (1, 2):
        steps = charbonnier(edit.diff(dim=axis), 0.001).movedim(axis, 1).mean((2, 3))
        within = steps[:, ::2].mean(1).detach() + 0.001
        for borders in (steps[:, 1::4], steps[:, 3::4], steps[:, 7::8]):
            total = total + ((borders.mean(1) + 0.001) / within - 1).relu().mean() / 6
    return total


def energy(edit: Tensor, wanted: Tensor) -> Tensor:
    """The difference in local contrast, band by band. Regression alone leaves too little."""

    def contrast(image: Tensor, factor: int) -> Tensor:
        band = _avg_pool(image.mean(-1, keepdim=True), factor)
        squares = band.diff(dim=1)[:, :, 1:].square() + band.diff(dim=2)[:, 1:].square()
        return (_avg_pool(squares, min(8, *squares.shape[1:3])) + 1e-5).sqrt()

    bands = [(contrast(edit, f) - contrast(wanted, f)).abs().mean() for f in (1, 2, 4)]
    return torch.stack(bands).mean()


def tone(small_edit: Tensor, large_edit: Tensor) -> Tensor:
    """The difference between the edits of one image at two sizes, each seen as 8x8 cells."""
    small, large = (
        F.adaptive_avg_pool2d(edit.permute(0, 3, 1, 2), 8) for edit in (small_edit, large_edit)
    )
    return charbonnier(small - large, 0.03).mean()


def guidance(guess: Tensor, guides: Tensor, guided: Tensor) -> Tensor:
    """Normals and occlusion, as read from an inner layer."""
    error = guess - _avg_pool(guides, guides.shape[1] // guess.shape[1])
    return (guided * error.abs() * _constant([1, 1, 1, 3], error)).mean()
