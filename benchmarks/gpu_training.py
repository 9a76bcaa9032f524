"""The steps of gpu.py that test, time and run training."""

import contextlib
import itertools
import math
import time
import timeit
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from unittest import mock

import torch
from numpy.random import Generator
from torch import Tensor

import relume
from relume.backends.torch.renderer import BlockModule
from relume.backends.triton.check import relative_error
from relume.models import store
from relume.models.renderer.layout import Layout
from relume.system import usable_cores
from relume.training import fused, passes, trainer
from relume.training.config import RECIPES, RendererRecipe, load_recipe
from relume.training.data import live
from relume.training.data.live import LiveSampler
from relume.training.fused import triton
from relume.training.runtime import ProcessGroup, process_group
from relume.training.scenes.library import Library
from relume.training.scenes.tracer import Tracer
from relume.training.scenes.views import compose
from relume.training.tasks.renderer import RendererTask
from relume.training.tasks.renderer_parameters import trainable_network

WHOLE_TOLERANCE = 0.1  # BF16 takes the products between levels, in the kernels' network too


def recipe_of(options: Namespace) -> RendererRecipe:
    if options.recipe:
        recipe = load_recipe(RendererRecipe, options.recipe)
    else:
        batch, crop = (2, 16) if options.rehearsal else (16, 448)
        recipe = replace(RECIPES["default"], layout=None, batch=batch, crop=crop, large_batch=0)
        recipe = replace(recipe, traced=0.0)  # no pair here has that layer
    return replace(recipe, start=options.start, seed=options.seed, steps=10**9)


def layout_of(recipe: RendererRecipe) -> Layout:
    return recipe.layout or relume.load_model(recipe.start).layout


@contextlib.contextmanager
def joined(options: Namespace) -> Iterator[ProcessGroup]:
    """A rehearsal takes Triton's kernels where a CPU would take the native ones."""
    rehearsed = mock.patch.object(fused, "choose", return_value=("triton", triton.TritonBlock))
    kernels = rehearsed if options.rehearsal else contextlib.nullcontext()
    with kernels, process_group(options.device) as group:
        yield group


def both_passes(
    recipe: RendererRecipe, module: type[BlockModule], device: torch.device, *, bf16: bool = True
) -> Callable[[Tensor], Tensor]:
    """From the network's input to the gradients of the start's parameters, end to end."""
    torch.manual_seed(0)
    start = relume.load_model(recipe.start)
    network = trainable_network(layout_of(recipe), start, fp8=False, module=module)
    weights = list(network.to(device).parameters())

    def run(inputs: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            head = network(inputs)
        gradients = torch.autograd.grad(head[..., :3].square().sum() / 16, weights)
        return torch.cat([gradient.flatten() for gradient in gradients])

    return run


def some_inputs(batch: int, side: int, device: torch.device) -> Tensor:
    random = torch.Generator(device).manual_seed(0)
    coarse = torch.rand((batch, 3, side // 8, side // 8), generator=random, device=device)
    colour = torch.nn.functional.interpolate(coarse, side, mode="bilinear").permute(0, 2, 3, 1)
    return passes.make_input(colour, colour.new_ones(2), random)


def check(options: Namespace) -> bool:
    recipe = recipe_of(options)
    with joined(options) as group:
        triton.check(layout_of(recipe), group.device)
        print("The training kernels pass the first-use check.")
        inputs = some_inputs(2, min(recipe.crop, 192), group.device)
        want = both_passes(recipe, BlockModule, group.device, bf16=False)(inputs)
        ours, theirs = (
            relative_error(both_passes(recipe, module, group.device)(inputs), want)
            for module in (triton.TritonBlock, BlockModule)
        )
    print(f"{recipe.start}'s gradients, from FP32's: {ours:.2%} off; in plain BF16 {theirs:.2%}")
    return ours <= max(WHOLE_TOLERANCE, theirs)


class NoisePairs:
    """In place of traced pairs, so that a step is timed by itself."""

    def __init__(self, recipe: RendererRecipe, device: torch.device) -> None:
        width, height = live.frame_size(recipe)
        shape = 8, live.HUD.stop, height, width
        self._pairs = torch.randint(100, 150, shape, dtype=torch.uint8, device=device)

    def advance(self, pixels: int) -> None:
        pass

    def choose(self, rng: Generator) -> Tensor:
        return self._pairs[int(rng.integers(len(self._pairs)))]


def milliseconds(work: Callable[[], object], calls: int, options: Namespace) -> float:
    """For one of `calls` in a row, in the fastest of three such runs."""
    calls, runs = (1, 1) if options.rehearsal else (calls, 3)

    def run() -> None:
        for _ in range(calls):
            work()
        (torch.cpu if options.rehearsal else torch.cuda).synchronize()

    return 1000 * min(timeit.repeat(run, number=1, repeat=runs)) / calls


def stepper(recipe: RendererRecipe, group: ProcessGroup, *, compiled: bool) -> Callable[[], object]:
    pairs = NoisePairs(recipe, group.device)
    run = trainer.Trainer(RendererTask([], recipe, group, compiled=compiled), recipe, group)
    sampler, steps = LiveSampler(pairs, recipe, group), itertools.count()
    return lambda: run.train_step(next(steps), sampler)


def measure(options: Namespace) -> bool:
    """What matters most comes first, in case the time runs out."""
    recipe = recipe_of(options)
    with joined(options) as group:
        triton.check(layout_of(recipe), group.device)  # which compiles the kernels side by side
        inputs = some_inputs(recipe.batch, recipe.crop, group.device)
        ours, plain = (
            both_passes(recipe, m, group.device) for m in (triton.TritonBlock, BlockModule)
        )
        kernels = milliseconds(lambda: ours(inputs), 5, options)
        print(f"Both passes of {recipe.batch} crops of {recipe.crop}: {kernels:.1f} ms")
        rival = milliseconds(lambda: plain(inputs), 5, options)
        print(f"  plain PyTorch in BF16: {rival / kernels:.2f} times as long")
        step = stepper(recipe, group, compiled=False)
        eager = milliseconds(step, 30, options)  # the recipe's kinds of step repeat after 30
        print(f"A whole step with --eager: {eager / kernels:.2f} times as long as both passes")
        if not options.no_compile:
            step = stepper(recipe, group, compiled=True)
            fast = milliseconds(step, 30, options)
            print(f"  compiled and replayed: {fast / kernels:.2f} times, {fast:.1f} ms")
        with torch.profiler.profile() as profile:
            for _ in range(1 if options.rehearsal else 10):
                step()
            (torch.cpu if options.rehearsal else torch.cuda).synchronize()
        order = "self_cpu_time_total" if options.rehearsal else "self_device_time_total"
        events = sorted(profile.key_averages(), key=lambda one: -getattr(one, order))
        if not options.rehearsal:  # an operator's time is that of its kernels, again
            events = [one for one in events if one.device_type == torch.autograd.DeviceType.CUDA]
        total = sum(getattr(one, order) for one in events) or 1
        for one in events[:20]:
            print(f"  {getattr(one, order) / total:6.1%} {one.count:6d} x {one.key[:80]}")
    return True


def gain(model: relume.Model, pairs: list[tuple[Tensor, Tensor]]) -> float:
    """By how many dB the model brings inputs nearer to their targets."""
    device = pairs[0][0].device
    network, random = relume.to_module(model).to(device), torch.Generator(device).manual_seed(0)
    before = after = 0.0
    with torch.no_grad():
        for pair in pairs:
            colour, target = (side.permute(0, 2, 3, 1) / 255 for side in pair)
            output = passes.apply_head(
                network(passes.make_input(colour, colour.new_ones(2), random)), colour
            )
            before += float((colour - target).square().sum())
            after += float((output - target).square().sum())
    return 10 * math.log10(before / after)


def train(options: Namespace) -> bool:
    """The checkpoint stays, so that the same command goes on from it, with new scenes."""
    recipe, state = recipe_of(options), options.output.with_suffix(".checkpoint")
    variety, scenes, size = (0.02, 1, (64, 64)) if options.rehearsal else (1.0, 12, (576, 512))
    library = Library.open(options.assets, variety=variety, workers=usable_cores())
    said = time.monotonic()

    def progress(done: int, total: int) -> None:
        nonlocal said
        if time.monotonic() > said + 20:
            said = time.monotonic()
            print(f"Step {done} of about {total}")

    with joined(options) as group:
        tracer = Tracer(library, group.device)
        composed = (compose(library, n, size=size, views=4, held_out=True) for n in range(scenes))
        held_out = [(pairs.input, pairs.target) for pairs in map(tracer.pairs, composed)]
        del tracer
        before = gain(relume.load_model(recipe.start), held_out)
        print(f"{recipe.start} gains {before:.2f} dB on {4 * scenes} held-out pairs")
        model = trainer.train(
            RendererTask,
            library,
            recipe,
            group=group,
            name=options.output.stem,
            state=state,
            logs=options.output.with_suffix(".logs"),
            resume=state.exists(),
            compiled=not options.no_compile,
            progress=progress,
            seconds=options.seconds,
        )
        store.save(model, options.output)
        print(f"Wrote {options.output}, which gains {gain(model, held_out):.2f} dB on them")
    return True
