"""Reading what the page sends: bodies within a limit, and their values with the right types."""

import dataclasses
import json
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request

from relume.errors import RelumeError
from relume.limits import MAX_SIDE
from relume.pipeline.controls import Controls
from relume.studio.masks import CHANNELS, Stroke

MEGABYTE = 1_000_000
MOST_RADIUS = 1000
_MOST_POINTS = 20_000
_CONTROLS = {field.name for field in dataclasses.fields(Controls)}
T = TypeVar("T")


async def chunks(request: Request, limit: int, refusal: str) -> AsyncIterator[bytes]:
    """A declared length is refused before any of it is read, and an undeclared one as it comes."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, refusal)
    async for chunk in request.stream():
        if (limit := limit - len(chunk)) < 0:
            raise HTTPException(413, refusal)
        yield chunk


def _refuse(name: str, wanted: str) -> RelumeError:
    return RelumeError(f"The request's {name} is not {wanted}. Reload the page.")


class Body:
    def __init__(self, values: object) -> None:
        if not isinstance(values, dict):
            raise _refuse("body", "a JSON object")
        self._values: dict[str, Any] = values

    @classmethod
    async def of(cls, request: Request) -> "Body":
        data = [chunk async for chunk in chunks(request, MEGABYTE, "The request is over 1 MB.")]
        try:
            return cls(json.loads(b"".join(data)))
        except (ValueError, RecursionError) as error:
            raise _refuse("body", "JSON") from error

    def get(self, name: str, kind: type[T]) -> T:
        if not isinstance(value := self._values.get(name), kind):
            raise _refuse(name, f"a {kind.__name__}")
        return value

    def choice(self, name: str, choices: Mapping[str, T]) -> T:
        if (key := self.get(name, str)) not in choices:
            raise _refuse(name, f"one of {', '.join(choices)}")
        return choices[key]

    def number(self, name: str, least: float, most: float) -> float:
        value = self._values.get(name)
        if not (isinstance(value, int | float) and least <= value <= most):
            raise _refuse(name, f"a number from {least} to {most}")
        return value

    def controls(self) -> Controls:
        values = self.get("controls", dict)
        if not values.keys() <= _CONTROLS:
            raise _refuse("controls", "made of Relume's controls")
        return Controls(**values)

    def stroke(self) -> Stroke:
        try:
            points = np.array(self.get("points", list), float)
        except (ValueError, TypeError, OverflowError):
            points = np.empty(0)
        usable = points.shape[1:] == (2,) and len(points) <= _MOST_POINTS
        if not (usable and np.isfinite(points).all()):
            raise _refuse("points", f"a list of up to {_MOST_POINTS} positions")
        return Stroke(
            points=points.clip(-4 * MAX_SIDE, 4 * MAX_SIDE),
            radius=self.number("radius", 0.5, MOST_RADIUS),
            softness=self.number("softness", 0, 1),
            opacity=self.number("opacity", 0, 1),
            protects=self.get("protects", bool),
            channels=self.choice("channels", CHANNELS),
        )
