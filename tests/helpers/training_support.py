"""Small pair sets and judges for the tests of training."""

from dataclasses import replace

import numpy as np
from PIL import Image
from support import scenery

from relume.training import trainer
from relume.training.config import RECIPES
from relume.training.data.pairs import PairSet
from relume.training.runtime import ProcessGroup
from relume.training.tasks.renderer import RendererTask

TINY = replace(RECIPES["tiny"], steps=4, batch=2, large_batch=0)


def brighter(frame):
    return (255 * (frame / 255) ** 0.8).astype(np.uint8)


def write_images(folder, images, suffix=".png"):
    folder.mkdir(parents=True, exist_ok=True)
    for n, image in enumerate(images):
        Image.fromarray(image).save(folder / f"shot {n:02d}{suffix}")


def own_pairs(folder, count=6):
    """A user's folder, whose targets are brighter than its inputs."""
    frames = [scenery(72, 64, seed) for seed in range(count)]
    write_images(folder / "input", frames)
    write_images(folder / "target", map(brighter, frames), ".webp")
    return folder


def train(folder, state, recipe=TINY, **options):
    sets, group = [PairSet.open(folder)], ProcessGroup()
    return trainer.train(
        RendererTask, sets, recipe, group=group, name="test", state=state, **options
    )


def small_judge(folder, kind):
    """A DINOv2 or a ResNet with random weights, stored as the Hub stores them."""
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "dinov2":
        config = transformers.Dinov2Config(
            hidden_size=16, num_hidden_layers=1, num_attention_heads=1, image_size=28
        )
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return str(folder)
