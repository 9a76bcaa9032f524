"""Carrying a model's weights into a layout of the same widths but other depths."""

from dataclasses import replace

from relume.arrays import Array
from relume.errors import RelumeError
from relume.models.renderer.layout import Layout
from relume.models.renderer.model import RendererModel
from relume.models.renderer.plan import Block, blocks_of

_ENTRY, _EXIT = ("adapter", "up", "up_scale", "skip_scale"), ("down", "head")


def _outline(layout: Layout) -> Layout:
    levels = tuple(replace(level, depth=1) for level in layout.levels)
    return replace(layout, levels=levels, core=replace(layout.core, depth=1), field="nvidia")


def _stages(layout: Layout) -> list[list[Block]]:
    """Runs of blocks of one kind and level."""
    stages: list[list[Block]] = []
    for block in blocks_of(layout):
        if not stages or (stages[-1][0].kind, stages[-1][0].level) != (block.kind, block.level):
            stages.append([])
        stages[-1].append(block)
    return stages


def inherit(model: RendererModel, layout: Layout) -> dict[str, Array]:
    """The parameters of `layout` that `model` supplies. A deeper stage's last blocks get none."""
    if _outline(model.layout) != _outline(layout):
        raise RelumeError(
            f"{model.name} has other widths or levels than the recipe's layout. Leave the layout "
            "out, as --recipe tune does, or change only its depths."
        )
    tensors = {}
    for olds, news in zip(_stages(model.layout), _stages(layout), strict=True):
        weights = [model.block_weights(block, "float") for block in olds]
        for position, block in enumerate(news):
            for name in block.shapes():
                source = 0 if name in _ENTRY else len(olds) - 1 if name in _EXIT else position
                if source < len(olds):
                    tensors[block.key(name)] = weights[source][name]
    return tensors
