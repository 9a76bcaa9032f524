"""Networks that judge images [B, H, W, 3] in 0..1: a GAN's critic, and pretrained features."""

from typing import Any

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

from relume.backends.torch.still import load_pretrained
from relume.errors import require

# A change that is always made could be made by the model too, unnoticed. One that is left out
# often enough cannot leak that way (Karras et al., "Training GANs with Limited Data", 2020).
_CHANCE = 0.5
_R1_WEIGHT = 0.1
_DINO_LAYERS = 6  # the early half sees materials and shading, at half the cost


def augment(rng: Generator, images: Tensor) -> Tensor:
    """Differentiable augmentations, drawn alike for photographs and for the model's images."""
    changed = []
    for image in images:
        if rng.random() < _CHANCE:
            image = image.flip(1)
        if rng.random() < _CHANCE:
            image = image.roll(rng.integers(8, size=2).tolist(), (0, 1))
        if rng.random() < _CHANCE:
            image = image * 2 ** rng.normal(0, 0.3)
        if rng.random() < _CHANCE:
            image = image.mean(-1, keepdim=True).lerp(image, 2 ** rng.normal(0, 0.4))
        changed.append(image)
    return torch.stack(changed)


class Critic(nn.Module):
    """A PatchGAN discriminator (Isola et al., 2017) between photographs and the model's images."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((6, 32), (32, 48), (48, 64)):
            layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(64, 1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Above 0 for what looks like a photograph. Fine detail is amplified, to be seen at all."""
        colour = images.permute(0, 3, 1, 2) * 2 - 1
        detail = colour - F.avg_pool2d(colour, 5, 1, 2, count_include_pad=False)
        return self.layers(torch.cat([colour, 4 * detail], 1)).permute(0, 2, 3, 1)

    def loss(self, photographs: Tensor, outputs: Tensor) -> Tensor:
        """Non-saturating, with the R1 penalty (Mescheder et al., 2018)."""
        photographs = photographs.detach().requires_grad_()
        real = self(photographs)
        (slope,) = torch.autograd.grad(real.sum(), photographs, create_graph=True)
        penalty = _R1_WEIGHT * slope.square().sum() / real.numel()
        return F.softplus(-real).mean() + F.softplus(self(outputs.detach())).mean() + penalty


def _pretrained(name: str, kind: str) -> Any:
    require("train", "transformers")
    return load_pretrained(name, kind)


def _normalised(images: Tensor) -> Tensor:
    mean, deviation = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((images - mean) / deviation).permute(0, 3, 1, 2)


class DinoDistance(nn.Module):
    """One minus the cosine between the patch features of two images."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = _pretrained(name, "dinov2")
        del self.model.encoder.layer[_DINO_LAYERS:]

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        got, wanted = (
            self.model(_normalised(p)).last_hidden_state[:, 1:] for p in (output, target)
        )
        return 1 - F.cosine_similarity(got, wanted, dim=-1).mean()


class PatchFeatures:
    """A ResNet's second stage: one vector for every 8x8 pixels. No loss uses it."""

    def __init__(self, name: str) -> None:
        self._model = _pretrained(name, "resnet")
        del self._model.encoder.stages[2:]

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> Tensor:
        """[patches, features], each the mean over 32x32 pixels."""
        features = self._model(_normalised(images)).last_hidden_state
        return F.avg_pool2d(features, 4, ceil_mode=True).movedim(1, -1).flatten(0, 2)
