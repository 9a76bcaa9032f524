"""Relume as a ComfyUI node. Copy this file into ComfyUI's custom_nodes folder."""

import dataclasses
import functools
import logging
import os
from typing import Any

import torch
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.utils import ProgressBar

import relume

_STYLES = ["standard", "natural", "cinematic"]
_SLIDERS = {  # default, greatest, tooltip
    "intensity": (1.0, 2.0, "The strength of the whole edit."),
    "tone": (1.0, 1.0, "Broad light and shade."),
    "structure": (1.0, 1.0, "Fine relief."),
    "detail": (1.0, 2.0, "Scales the fine part of the edit."),
    "colour": (1.0, 2.0, "Scales the broad part of the edit."),
    "scale": (0.0, 4.0, "The size at which the network works. Lower is faster. 0 is automatic."),
}
_PLACEHOLDER_MASK = (1, 64, 64)  # Load Image gives these zeros for a picture without alpha


def _changed_at(path: str) -> int | None:
    return os.stat(path).st_mtime_ns if os.path.exists(path) else None  # noqa: PTH110, PTH116


@functools.lru_cache(maxsize=1)
def _renderer(model: str, device: str, changed_at: int | None) -> relume.Renderer:
    return relume.Renderer(model, device=device)


def _controls(preset: str, widgets: dict[str, Any]) -> relume.Controls:
    """A widget that has been moved overrides the preset, as a flag does."""
    usual, chosen = relume.Controls(), relume.load_preset(preset or "default")
    # Stored workflows have a scale of 1 beside presets whose own scale is meant to count.
    if widgets["scale"] == 0 or (widgets["scale"] == 1 and chosen.scale != "auto"):
        widgets = widgets | {"scale": "auto"}
    moved = {name: value for name, value in widgets.items() if value != getattr(usual, name)}
    return dataclasses.replace(chosen, **moved)


def _masks(mask: torch.Tensor | None, images: torch.Tensor) -> list[Any]:
    """An array, or None, for each image."""
    count = len(images)
    if mask is None:
        return [None] * count
    mask = mask.reshape(-1, *mask.shape[-2:]).to("cpu", torch.float32)
    if mask.shape == _PLACEHOLDER_MASK and mask.shape[1:] != images.shape[1:3] and not mask.any():
        logging.getLogger("relume").warning("Relume ignores Load Image's empty mask.")
        return [None] * count
    if len(mask) not in (1, count):
        raise relume.RelumeError(
            f"There are {len(mask)} masks for {count} images. Give one mask, or one for each."
        )
    return list(mask.detach().clamp(0, 1).expand(count, -1, -1).numpy())


class Relume:
    DESCRIPTION = "Gives game frames and renders richer light and materials."
    CATEGORY = "image/postprocessing"
    FUNCTION = "render"
    RETURN_TYPES = ("IMAGE",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        def text(default: str, tooltip: str) -> tuple[str, dict[str, str]]:
            return "STRING", {"default": default, "tooltip": tooltip}

        sliders = {
            name: ("FLOAT", {"default": usual, "min": 0, "max": top, "step": 0.01, "tooltip": tip})
            for name, (usual, top, tip) in _SLIDERS.items()
        }
        batch = "Stills are rendered one by one. In a clip, each frame is steadied by the last."
        return {
            "required": {
                "images": ("IMAGE", {}),
                "batch": (["stills", "clip"], {"tooltip": batch}),
                **sliders,
                "style": (_STYLES, {"tooltip": "The last two add a colour grade."}),
                "preset": text("", "A preset's name or file. Moved widgets override it."),
                "model": text("default", "A shipped model's name, or a file of weights."),
                "device": text("auto", "auto, cpu, or a PyTorch device such as cuda."),
            },
            "optional": {"mask": ("MASK", {"tooltip": "1 is edited, and 0 is left as it is."})},
        }

    @classmethod
    def IS_CHANGED(cls, model: str = "", preset: str = "", **_: object) -> str:
        """ComfyUI sees only the names of these files, and would keep a stale result."""
        return repr([_changed_at(name.strip()) for name in (model or "", preset or "")])

    def render(
        self,
        images: torch.Tensor,
        batch: str,
        style: str,
        preset: str,
        model: str,
        device: str,
        mask: torch.Tensor | None = None,
        **sliders: float,
    ) -> tuple[torch.Tensor]:
        controls = _controls(preset.strip(), {**sliders, "style": _STYLES.index(style)})
        masks = _masks(mask, images)
        if any(one is not None for one in masks) and controls.mask_rect is None:
            controls = dataclasses.replace(controls, mask_rect=(0, 0, 0, 0))  # as ComfyUI stretches
        renderer = _renderer(model.strip(), device.strip(), _changed_at(model.strip()))
        result, bar = torch.empty(images.shape, dtype=torch.float32), ProgressBar(len(images))
        for index, image in enumerate(images):
            throw_exception_if_processing_interrupted()
            frame = renderer.render(
                image.detach().to("cpu", torch.float32).numpy(),
                controls=controls,
                motion="estimate" if batch == "clip" else None,
                mask=masks[index],
                reset=batch == "stills" or index == 0,
            )
            result[index] = torch.from_numpy(frame)
            bar.update(1)
        return (result,)


NODE_CLASS_MAPPINGS = {"Relume": Relume}
NODE_DISPLAY_NAME_MAPPINGS = {"Relume": "Relume"}
