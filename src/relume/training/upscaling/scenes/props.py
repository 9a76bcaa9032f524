"""Ray casting among things that move, without building the scene's search tree again.

Each prop is parked deep under the ground, and a ray that nears its pose is carried there.
"""

from dataclasses import dataclass, replace

import numpy as np

from relume.arrays import Array
from relume.training.scenes.mesh import Part
from relume.training.scenes.tracer import Tracer


@dataclass(frozen=True)
class Pose:
    """Where a prop is, which in its own space fills the unit ball."""

    centre: Array
    rotation: Array
    radius: float

    def to_local(self, points: Array) -> Array:
        return (points - self.centre) @ self.rotation / self.radius

    def to_world(self, points: Array) -> Array:
        return points @ self.rotation.T * self.radius + self.centre


def _berth(prop: int) -> Array:
    return np.array([0, -30 - 5 * prop, 0], np.float32)


def _parked(parts: list[Part], prop: int) -> list[Part]:
    points = np.concatenate([part.corners.reshape(-1, 3) for part in parts])
    middle = (points.min(0) + points.max(0)) / 2
    radius = np.linalg.norm(points - middle, axis=1).max() * 1.001
    return [replace(p, corners=(p.corners - middle) / radius + _berth(prop)) for p in parts]


class PropTracer(Tracer):
    def __init__(self, scenery: list[Part], props: list[list[Part]]) -> None:
        groups = [scenery, *(_parked(parts, prop) for prop, parts in enumerate(props))]
        super().__init__([part for group in groups for part in group])
        counts = [sum(len(part.corners) for part in group) for group in groups]
        self.prop_of = np.repeat(np.arange(-1, len(props)), counts)  # by face; -1 is scenery
        self._starts = np.cumsum(counts)
        self._at_rest = self._normals.copy(), self._planes.copy(), self._texels_per_metre.copy()
        self._poses: dict[int, Pose] = {}

    def pose(self, poses: dict[int, Pose]) -> None:
        """Other props leave the scene."""
        self._poses, (normals, planes, texels) = poses, self._at_rest
        for prop, pose in poses.items():
            faces = slice(*self._starts[prop : prop + 2])
            turned = normals[faces].reshape(-1, 3) @ pose.rotation.T
            self._normals[faces] = turned.reshape(-1, 3, 3)
            self._planes[faces] = planes[faces] @ pose.rotation.T
            self._texels_per_metre[faces] = texels[faces] / pose.radius

    def cast(self, origin: Array, direction: Array, reach: Array) -> tuple[Array, Array, Array]:
        distance, face, weights = super().cast(origin, direction, reach)
        for prop, pose in self._poses.items():
            offset = (pose.centre - origin).astype(np.float32)
            along = np.einsum("...c,...c->...", offset, direction)
            near = np.einsum("...c,...c->...", offset, offset) - along**2 < pose.radius**2
            near &= along > -pose.radius
            if not near.any():
                continue
            skipped, rays = np.maximum(along[near] - pose.radius, 0), direction[near]
            starts = np.broadcast_to(origin, direction.shape)[near] + rays * skipped[:, None]
            found = super().cast(
                pose.to_local(starts) + _berth(prop), rays @ pose.rotation, np.array(2.0)
            )
            met = skipped + found[0] * pose.radius
            first = met < np.minimum(distance, reach)[near]
            near[near] = first
            distance[near], face[near], weights[near] = met[first], found[1][first], found[2][first]
        return distance, face, weights
