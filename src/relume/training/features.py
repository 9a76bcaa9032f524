"""Pretrained networks that judge pictures. Pictures are [B, H, W, 3] in 0..1."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relume.errors import RelumeError, first_line, require

_EXAMPLES = {"dinov2": "facebook/dinov2-small", "resnet": "microsoft/resnet-50"}
_DINO_LAYERS = 6  # the early half sees materials and shading, at half the cost


def pretrained(name: str, kind: str) -> Any:
    """A frozen model from the Hugging Face Hub or a folder, whose `model_type` is `kind`."""
    require("train", "transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise RelumeError(
            f"Cannot load {name} ({first_line(error)}). Connect to the Hugging Face Hub "
            "once, or give the path of a folder that holds the model."
        ) from error
    if model.config.model_type != kind:
        raise RelumeError(f"{name} is not a {kind} model. Name one, such as {_EXAMPLES[kind]}.")
    return model.eval().requires_grad_(False)


def _normalised(pictures: Tensor) -> Tensor:
    mean, deviation = pictures.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((pictures - mean) / deviation).permute(0, 3, 1, 2)


class DinoDistance(nn.Module):
    """One minus the cosine between the patch features of two pictures."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = pretrained(name, "dinov2")
        del self.model.encoder.layer[_DINO_LAYERS:]

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        got, wanted = (
            self.model(_normalised(p)).last_hidden_state[:, 1:] for p in (output, target)
        )
        return 1 - F.cosine_similarity(got, wanted, dim=-1).mean()


class PatchFeatures:
    """A ResNet's second stage: one vector for every 8x8 pixels. No loss uses it."""

    def __init__(self, name: str) -> None:
        self._model = pretrained(name, "resnet")
        del self._model.encoder.stages[2:]

    @torch.inference_mode()
    def __call__(self, pictures: Tensor) -> Tensor:
        """[patches, features], each the mean over 32x32 pixels."""
        features = self._model(_normalised(pictures)).last_hidden_state
        return F.avg_pool2d(features, 4, ceil_mode=True).movedim(1, -1).flatten(0, 2)
