"""The per-pixel work on a PyTorch device. The reference's steps run there as they are."""

from typing import TYPE_CHECKING

from torch import Tensor

from relume.arrays import LUMA
from relume.engines.base import FrameInputs
from relume.engines.torch.engine import DeviceEngine
from relume.frame.checks import white_of
from relume.frame.lanes import make_lanes
from relume.frame.reference import Pixels
from relume.network.geometry import field_size

if TYPE_CHECKING:
    from relume.frame.flow import Motion

_CUT, _SAMPLED = 0.3, slice(None, None, 5)  # as in `flow.supplied`


class TensorPixels(Pixels):
    engine: DeviceEngine

    def estimate_motion(self, previous: Tensor, current: Tensor) -> "Motion | None":
        """Optical flow is the one step that runs on the host."""
        from relume.frame.flow import Motion

        home = self.engine.home
        fetches = [home.download(picture) for picture in (previous, current)]
        moved = super().estimate_motion(*(Pixels.to_colour(self, fetch()) for fetch in fetches))
        if moved is None:
            return None
        pictures = moved.vectors, moved.confidence
        return Motion(*(None if p is None else home.upload(p) for p in pictures))  # type: ignore[arg-type]

    def supplied_motion(
        self, previous: Tensor, current: Tensor, vectors: Tensor
    ) -> "Motion | None":
        from relume.frame.flow import Motion

        steps = current[_SAMPLED].float() - previous[_SAMPLED]
        red, green, blue = (share * steps[..., i] for i, share in enumerate(LUMA.tolist()))
        is_cut = (red + green + blue).abs().mean() > _CUT * white_of(current)
        return None if is_cut else Motion(vectors, None)  # type: ignore[arg-type]

    def head(self, inputs: FrameInputs) -> Tensor:
        field = field_size(self.engine.layout, inputs.size)
        return self.engine.run_tensor(make_lanes(inputs, field))
