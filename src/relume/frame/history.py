"""What passes from one frame to the next, and when it may."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from relume.frame.canvas import Canvas
from relume.frame.either import Picture
from relume.frame.reference import Pixels
from relume.frame.steering import Steering

if TYPE_CHECKING:
    from relume.frame.flow import Motion


@dataclass(frozen=True)
class Past:
    watched: Picture  # the last input, scaled if that made it smaller, since flow is costly
    neurals: list[Picture]  # each pass's last picture on the canvas, before grade and intensity
    canvas: Canvas
    steering: Steering
    frames: int  # since the last reset

    def goes_on_with(self, canvas: Canvas, steering: Steering, passes: int) -> bool:
        same_work = (self.canvas, len(self.neurals)) == (canvas, passes)
        return same_work and not steering.differs_from(self.steering)

    def motion_to(self, pixels: Pixels, watched: Picture, motion: Picture | str) -> "Motion | None":
        """The motion on the canvas, or None at a cut."""
        from relume.frame import flow  # OpenCV is slow to import, and stills do without it

        canvas = self.canvas
        if isinstance(motion, str):
            moved = pixels.estimate_motion(self.watched, watched)
        else:
            vectors = canvas.scale_motion(motion) if canvas.shrinks else motion
            moved = pixels.supplied_motion(self.watched, watched, vectors)
        if moved is None or canvas.is_source:
            return moved
        vectors = canvas.pad(canvas.scale_motion(moved.vectors))
        return flow.Motion(vectors, canvas.shares(moved.confidence))
