"""The controls as one network is to see them, and those that would do nothing."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from relume.frame.controls import MASK_BLENDS, Controls
from relume.frame.guides import Guides


class Steering(NamedTuple):
    """The control fields of `FrameInputs`."""

    tone: float
    structure: float
    skin: float
    style: int
    auto_mask: bool
    mask_blend: int

    def differs_from(self, other: "Steering") -> bool:
        """The history shows the old values, so the original drops it at such a change."""
        return any(abs(mine - theirs) > 1e-5 for mine, theirs in zip(self, other, strict=True))


def _wants_auto_mask(controls: Controls) -> bool:
    return controls.skin is not None if controls.auto_mask is None else controls.auto_mask


def steer(controls: Controls, trained: Collection[str], *, masked: bool) -> Steering:
    """A lane that a model never saw move would only spoil its picture, so it stays at rest."""
    replaced = masked and controls.mask_blend == "replace"
    return Steering(
        tone=controls.tone if "tone" in trained else 1.0,
        structure=controls.structure if "structure" in trained else 1.0,
        skin=controls.skin if controls.skin is not None and "skin" in trained else -1.0,
        style=controls.style if "style" in trained else 0,
        auto_mask=_wants_auto_mask(controls) and "auto_mask" in trained and not replaced,
        mask_blend=MASK_BLENDS.index(controls.mask_blend),
    )


def _untrained(controls: Controls, model: str, trained: Collection[str]) -> Iterator[str]:
    moved = {
        "tone": controls.tone != 1,
        "structure": controls.structure != 1,
        "skin": controls.skin is not None,
        "auto_mask": bool(controls.auto_mask),
    }
    for name in moved:
        if moved[name] and name not in trained:
            yield f"{model} was not trained for {name}, which is ignored. Choose another model."
    for name in ("tone", "structure", "skin"):
        if name in trained and (getattr(controls, name) or 0) > 1:
            yield f"{model} is meant for {name} up to 1, and more may spoil the picture."
    if controls.style and "style" not in trained:
        yield f"{model} was not trained for styles: style {controls.style} gives only its grade."


def idle_controls(
    controls: Controls, guides: Guides, model: str, trained: Collection[str]
) -> Iterator[str]:
    """A sentence for each control that is set and may not do what the user expects."""
    yield from _untrained(controls, model, trained)
    automatic, masked = _wants_auto_mask(controls), guides.mask is not None
    if controls.skin is not None and not automatic:
        yield "skin has no effect while auto_mask is off."
    if automatic and masked and controls.mask_blend == "replace":
        yield "The mask replaces the automatic mask, and so skin. Set mask_blend to keep both."
    if controls.mask_blend != "replace" and not (automatic and masked):
        yield "mask_blend has no effect without both a mask and auto_mask."
    if controls.mask_rect and not masked:
        yield "mask_rect has no effect without a mask."
    if controls.ui_rect and guides.ui is None:
        yield "ui_rect has no effect without a UI picture."
    if isinstance(guides.motion, str) and (controls.motion_rect or controls.motion_scale != (1, 1)):
        yield "motion_scale and motion_rect act on supplied motion, not on estimated motion."
