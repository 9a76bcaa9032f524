"""Holding the engine to the PyTorch reference, on the same device."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from relume.backends.base import FrameInputs
from relume.backends.torch.renderer import BlockModule
from relume.backends.triton import tuning
from relume.backends.triton.engine import TritonEngine
from relume.backends.triton.program import Source, frame_source, from_operands, to_operands
from relume.errors import RelumeError
from relume.geometry import Size
from relume.models.renderer.layout import INPUT_CHANNELS, Layout
from relume.models.renderer.model import RendererModel

# Relative RMS errors of one block, and of the head. E4M3 roundings flip at the least disturbance
# and the flips spread, so in fp8 only single blocks can be compared closely.
TOLERANCES = {"float": (0.01, 0.02), "fp8": (0.08, 0.3)}
_MOST_QUADS = 161
_log = logging.getLogger("relume")


def relative_error(got: Tensor, want: Tensor) -> float:
    return float((got - want).norm() / want.norm().clamp(min=1e-20))


def trial_size(layout: Layout) -> Size:
    """Small, with partial windows, margins, and more than one group of global tokens."""
    quads = (min((tokens << len(layout.levels)) // 4 | 1, _MOST_QUADS) for tokens in (9, 5))
    return Size(*(layout.quad * side for side in quads))


def trial_input(padded: Size, device: torch.device) -> Tensor:
    """As a frame would give them: noise, colour and history, and the controls at rest."""
    rng = np.random.default_rng(0)
    net_input = np.zeros((padded.height, padded.width, INPUT_CHANNELS), np.float16)
    net_input[..., :3] = rng.standard_normal((*net_input.shape[:2], 3))
    net_input[..., 4:10] = rng.uniform(-1 / 16, 1 / 16, (*net_input.shape[:2], 6))
    net_input[..., [3, 11, 12]], net_input[..., 13:15] = 1, -1
    return torch.tensor(net_input, dtype=torch.float32, device=device)


def block_errors(
    engine: TritonEngine, model: RendererModel, net_input: Tensor
) -> Iterator[tuple[float, Tensor]]:
    """Each block's error on the reference's own input, and what the reference hands on."""
    buffers = engine.make_buffers(Size(net_input.shape[1], net_input.shape[0]))
    levels, x = buffers.levels, net_input[None]
    skips: dict[int | None, Tensor] = {}
    for block in buffers.plan.blocks:
        with torch.device(net_input.device):  # one block at a time, to hold few weights in FP32
            step = BlockModule(block, engine.precision)
            weights = model.block_weights(block, engine.precision)
            step.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
        skip = skips.pop(block.skip, None)
        inputs = {block.level: x} if skip is None else {block.level: skip, block.level + 1: x}
        if block.entry != "adapter":
            for level, values in inputs.items():
                levels[level].copy_(to_operands(values[0], levels[level].dtype))
        engine.run_block(block, buffers, Source(net_input))
        z, x = step(x, skip)
        pairs = [(buffers.head, x)] if block.exit == "head" else [(levels[block.level], z)]
        if block.exit in ("pool", "down"):
            skips[block.index] = z
            pairs.append((levels[block.level + 1], x))
        errors = [relative_error(from_operands(got), want[0]) for got, want in pairs]
        yield float(np.max(errors)), x[0]  # unlike `max`, this keeps NaN


def hold(subject: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise RelumeError(f"{subject} is {error:.1%} from the reference, over {tolerance:.0%}.")


def check_input(engine: TritonEngine, frame: FrameInputs, net_input: Tensor) -> None:
    """The first block must make the same of a frame as of the reference's input channels for it."""
    buffers, outputs = engine.make_buffers(Size(net_input.shape[1], net_input.shape[0])), []
    for source in (frame_source(frame), Source(net_input)):
        engine.run_block(buffers.plan.blocks[0], buffers, source)
        outputs.append(from_operands(buffers.levels[0]))
    of_block, _ = TOLERANCES[engine.precision]
    hold("The making of the input channels", relative_error(*outputs), of_block)


def _check_tiles(engine: TritonEngine, model: RendererModel) -> None:
    subject = repr((model.digest(), engine.precision, sorted(engine.tiles.items())))
    if engine.cache.read(subject) == "passed":
        return
    of_block, of_head = TOLERANCES[engine.precision]
    with engine.context.working("the first-use check"):
        net_input = trial_input(trial_size(model.layout), engine.context.device)
        for index, (error, head) in enumerate(block_errors(engine, model, net_input)):  # noqa: B007
            hold(f"Block {index}", error, of_block)
        first = engine.run_tensor(net_input).to(torch.float32, copy=True)
        hold("The head", relative_error(first, head), of_head)
        # This records the graph, and leaves other values behind.
        engine.run_tensor(net_input.flip(0)).zero_()
        if not torch.equal(engine.run_tensor(net_input).float(), first):
            raise RelumeError("A replayed frame differs from the same frame launched directly.")
    engine.cache.write(subject, "passed")


def check(engine: TritonEngine, model: RendererModel) -> None:
    """Raise an error unless the engine agrees with the reference. A pass is remembered.

    A compiler's faults tend to show only with some tile sizes, so the plainest get a second try.
    """
    try:
        _check_tiles(engine, model)
    except RelumeError as error:
        if engine.tiles == engine.plain_tiles:
            raise
        engine.use_tiles(engine.plain_tiles)
        _check_tiles(engine, model)
        tuning.remember(engine.tiles, engine.cache)
        _log.warning("Triton's fastest tiles failed their check, so plainer ones run. %s", error)
