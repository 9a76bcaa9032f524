"""Rendering a scene's views, on the CPU or on an NVIDIA GPU."""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from relume.arrays import Array
from relume.errors import RelumeError
from relume.training.scenes import native, records
from relume.training.scenes.geometry import LIBRARY_TABLES, radiance, world
from relume.training.scenes.library import Library
from relume.training.scenes.post import AOV_CHANNELS, Aovs, Pairs, PostProcess, levels, upload
from relume.training.scenes.views import SceneViews, Size, View, compose

__all__ = ["Pairs", "Tracer", "as_image", "as_tensor", "load_cuda", "whole_frame"]

_RAYS = {"cpu": 1, "cuda": 4}  # of occlusion, a pixel
_SCRATCH = {
    "hits": records.HIT,
    "gbuffer": records.GBUFFER,
    "light": records.LIGHT,
    "spare_light": records.LIGHT,
}


def _check(error: bytes | None) -> None:
    if error:
        raise RelumeError(
            f"The tracer cannot run on the GPU: {error.decode()}. Check that the driver is as new "
            "as nvcc, or pass --device cpu."
        )


def load_cuda(device: torch.device) -> ctypes.CDLL:
    """The tracer for that GPU, which must have its index. nvcc compiles it on first use."""
    if device.type != "cuda" or torch.version.hip:
        raise RelumeError(f"The tracer runs on the CPU and on NVIDIA GPUs, and not on {device}.")
    kernels = native.cuda(torch.cuda.get_device_capability(device))
    _check(kernels.relume_check(device.index))
    return kernels


def as_tensor(image: Array, device: torch.device) -> Tensor:
    """[H, W, C] as [1, C, H, W]."""
    return upload(np.ascontiguousarray(image.transpose(2, 0, 1)[None]), device)


def as_image(tensor: Tensor) -> Array:
    """[1, C, H, W] as [H, W, C], or as [H, W] if there is one channel."""
    return tensor[0].permute(1, 2, 0).squeeze(2).cpu().numpy()


class Tracer:
    """Holds the library on a device. On a GPU it works on the current stream, without waiting."""

    def __init__(self, library: Library, device: torch.device | str) -> None:
        self.device = torch.empty(0, device=device).device
        self._kernels = native.cpu() if self.device.type == "cpu" else load_cuda(self.device)
        self._library = {
            name: torch.from_numpy(library.tables[name].view(np.uint8)).to(self.device)
            for name in LIBRARY_TABLES
        }

    def _render(self, addresses: Array, view: View, size: Size) -> Aovs:
        (width, height), device = size, self.device
        buffers = {
            name: torch.empty(height, width, layout.itemsize, dtype=torch.uint8, device=device)
            for name, layout in _SCRATCH.items()
        }
        shape = 1, sum(AOV_CHANNELS), height, width
        buffers["aovs"] = torch.empty(shape, dtype=torch.float32, device=device)
        frame = records.record(
            records.FRAME,
            width=width,
            height=height,
            samples=view.style.samples,
            rays=_RAYS[device.type],
            **{name: buffer.data_ptr() for name, buffer in buffers.items()},
        )
        arguments = addresses.ctypes, view.camera.record().ctypes, view.look.ctypes, frame.ctypes
        if device.type == "cuda":
            stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)
            _check(self._kernels.relume_render(*arguments, device.index, stream))
        else:
            self._kernels.relume_render(*arguments)
        return Aovs(*buffers["aovs"].nan_to_num_(0, 0, 0).split(AOV_CHANNELS, 1))

    def aovs(self, scene_views: SceneViews) -> Iterator[Aovs]:
        """Of each view."""
        scene = scene_views.geometry.tables.items()
        held = self._library | {name: upload(t.view(np.uint8), self.device) for name, t in scene}
        addresses = world({name: tensor.data_ptr() for name, tensor in held.items()})
        for view in scene_views.views:
            yield self._render(addresses, view, scene_views.size)

    def pairs(self, scene_views: SceneViews) -> Pairs:
        each = [
            PostProcess(view, aovs.game, aovs.emission).pair(aovs)
            for view, aovs in zip(scene_views.views, self.aovs(scene_views), strict=True)
        ]
        return Pairs(*map(torch.cat, zip(*each, strict=True)))


def whole_frame(
    library: Library,
    seed: int | Sequence[int],
    size: Size,
    *,
    samples: int = 1,
    held_out: bool = False,
) -> Array:
    """A game's whole screen, [H, W, 3] uint8, with `samples` x `samples` points a pixel.

    It has no target and no HUD, and is drawn on the CPU. Sizes of one shape show the same view.
    """
    scene_views = compose(library, seed, size=size, views=1, held_out=held_out, whole=True)
    (view,) = scene_views.views
    shaded = scene_views.geometry.shade_frame(library, view.camera, view.look, size, samples)
    clean = replace(view, style=replace(view.style, smoke=0, softness=0, compression=0, grain=0))
    linear = (as_tensor(x, torch.device("cpu")) for x in (radiance(shaded), shaded["emission"]))
    return as_image(levels(PostProcess(clean, *linear).frame))
