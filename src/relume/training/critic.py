"""A discriminator that tells the model's pictures from photographs, patch by patch."""

import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor, nn

# A change that is always made could be made by the model too, unnoticed. One that is left out
# often enough cannot leak that way (Karras et al., "Training GANs with Limited Data", 2020).
_CHANCE = 0.5
_SMOOTHNESS = 0.1  # weight of the penalty on the critic's gradient at photographs


def disguise(rng: Generator, pictures: Tensor) -> Tensor:
    """Differentiable changes, drawn alike for photographs and for the model's pictures."""
    changed = []
    for picture in pictures:
        if rng.random() < _CHANCE:
            picture = picture.flip(1)
        if rng.random() < _CHANCE:
            picture = picture.roll(rng.integers(8, size=2).tolist(), (0, 1))
        if rng.random() < _CHANCE:
            picture = picture * 2 ** rng.normal(0, 0.3)
        if rng.random() < _CHANCE:
            picture = picture.mean(-1, keepdim=True).lerp(picture, 2 ** rng.normal(0, 0.4))
        changed.append(picture)
    return torch.stack(changed)


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in ((6, 32), (32, 48), (48, 64)):
            layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*layers, nn.Conv2d(64, 1, 3, 1, 1))

    def forward(self, pictures: Tensor) -> Tensor:
        """Above 0 for what looks like a photograph. Fine detail is amplified, to be seen at all."""
        colour = pictures.permute(0, 3, 1, 2) * 2 - 1
        detail = colour - F.avg_pool2d(colour, 5, 1, 2, count_include_pad=False)
        return self.layers(torch.cat([colour, 4 * detail], 1)).permute(0, 2, 3, 1)

    def own_loss(self, photographs: Tensor, outputs: Tensor) -> Tensor:
        photographs = photographs.detach().requires_grad_()
        real = self(photographs)
        (slope,) = torch.autograd.grad(real.sum(), photographs, create_graph=True)
        penalty = _SMOOTHNESS * slope.square().sum() / real.numel()
        return F.softplus(-real).mean() + F.softplus(self(outputs.detach())).mean() + penalty
