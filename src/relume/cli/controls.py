"""The flags that set `Controls`."""

import dataclasses
from typing import Annotated

from cyclopts import Parameter

from relume.pipeline.controls import Controls, EditFilter, MaskBlend, Rect, Scale


@Parameter(name="*", group="Controls", show_default=False)
@dataclasses.dataclass(frozen=True, kw_only=True)
class ControlFlags:
    """
    Args:
        preset: A TOML file, or subtle, natural, cinematic, portrait, photoreal or draft. Other
            flags override it.
        intensity: Strength of the whole edit, 0 to 2. By default 1.
        tone: Strength of broad light and shade. By default 1; 2 at most.
        structure: Strength of fine relief. By default 1; 2 at most.
        style: 0 standard (the default), 1 natural, 2 cinematic.
        skin: Structure on characters, 0 to 2. Turns the automatic mask on.
        auto_mask: Have the network find the characters.
        mask_blend: How --mask meets the automatic mask. By default it replaces it.
        detail: Scales the fine part of the edit, 0 to 2. By default 1.
        colour: Scales the broad part of the edit, 0 to 2. By default 1.
        scale: Run the network at this times the frame's size, 0.1 to 4. Lower is faster. By
            default auto: 1, but our own models work at 1080 lines on a frame of over 1200.
        working_size: Run the network with this many pixels on the longer side, times --scale.
        edit_filter: How a smaller edit is enlarged. By default guided by the frame's edges.
        passes: Run again on the result, 1 to 10 times in all.
        wrap: The picture is a repeating texture, whose edges must still join.
        seed: Seeds the network's noise. By default 0.
        ui_correction: With --no-ui-correction, --ui and --backbuffer are ignored.
        enabled: With --no-enabled, frames are copied without an edit.
        reset: Start afresh at every frame: no history, and the same noise.
        motion_scale: X Y: multiplies supplied motion. A negative number flips an axis.
        rect: LEFT TOP WIDTH HEIGHT: render only this part. A size of 0 reaches to the edge.
        mask_rect: The part of the mask to stretch over what is rendered.
        motion_rect: The same for supplied motion.
        ui_rect: The same for the UI picture.
    """

    preset: str | None = None
    intensity: float | None = None
    tone: float | None = None
    structure: float | None = None
    style: int | None = None
    skin: float | None = None
    auto_mask: Annotated[bool | None, Parameter(negative="--no-auto-mask")] = None
    mask_blend: MaskBlend | None = None
    detail: float | None = None
    colour: Annotated[float | None, Parameter(alias="--color")] = None
    scale: Scale | None = None
    working_size: int | None = None
    edit_filter: EditFilter | None = None
    passes: int | None = None
    wrap: Annotated[bool | None, Parameter(negative="--no-wrap")] = None
    seed: int | None = None
    ui_correction: Annotated[bool | None, Parameter(negative="--no-ui-correction")] = None
    enabled: Annotated[bool | None, Parameter(negative="--no-enabled")] = None
    reset: Annotated[bool | None, Parameter(negative="--no-reset")] = None
    motion_scale: tuple[float, float] | None = None
    rect: Rect | None = None
    mask_rect: Rect | None = None
    motion_rect: Rect | None = None
    ui_rect: Rect | None = None

    def controls(self) -> Controls:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if "preset" not in given:
            return Controls(**given)
        from relume.pipeline.presets import load_preset

        return dataclasses.replace(load_preset(given.pop("preset")), **given)
