"""Changing what a scene writes for a while, and putting every setting back."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import bpy


@contextlib.contextmanager
def _changed(owner: bpy.types.bpy_struct, **values: object) -> Iterator[None]:
    """All are read first, as setting one may change those after it. None only restores."""
    old = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
    try:
        for name in old:
            if values[name] is not None:
                setattr(owner, name, values[name])
        yield
    finally:
        for name, value in old.items():
            if getattr(owner, name) != value:
                setattr(owner, name, value)


@contextlib.contextmanager
def writing_passes(scene: bpy.types.Scene, path: Path) -> Iterator[None]:
    """The scene renders linear colour and motion vectors into a multilayer EXR.

    Blender shows and converts such a file's first layer, so that must be the one that is edited.
    """
    render, is_new = scene.render, bpy.app.version >= (5, 0)
    layers = [layer for layer in scene.view_layers if layer.use] or [scene.view_layers[0]]
    tree = scene.compositing_node_group if is_new else scene.use_nodes
    composited = tree and render.use_compositing
    # Blender 4 sorts layers by name. Where one would come first, the composite is written alone.
    alone = composited and not is_new and any(f"{one.name}." < "Composite." for one in layers)
    with contextlib.ExitStack() as stack:

        def change(owner: bpy.types.bpy_struct, **values: object) -> None:
            stack.enter_context(_changed(owner, **values))

        change(layers[0], use_pass_vector=True)
        for spare in [] if composited else layers[1:]:
            change(spare, use=False)
        change(render, filepath=str(path), use_file_extension=True, use_overwrite=True)
        change(render, use_multiview=False, use_sequencer=False)
        change(
            render.image_settings,
            media_type="MULTI_LAYER_IMAGE",  # from Blender 5
            file_format="OPEN_EXR" if alone else "OPEN_EXR_MULTILAYER",
            color_mode="RGBA",
            color_depth="32",
            exr_codec="ZIP",
            color_management="FOLLOW_SCENE",
        )
        yield


def save_as_viewed(scene: bpy.types.Scene, linear: Path) -> None:
    """Beside `linear`, in the scene's own format and colour management. For a movie, as PNG."""
    render, settings = scene.render, scene.render.image_settings
    if settings.file_format.startswith("OPEN_EXR"):
        return
    png = {"media_type": "IMAGE", "file_format": "PNG", "color_mode": None, "color_depth": None}
    image = bpy.data.images.load(str(linear))
    try:
        with _changed(settings, **png if render.is_movie_format else {}):
            image.save_render(str(linear.with_suffix(render.file_extension)), scene=scene)
    finally:
        bpy.data.images.remove(image)
