"""The bodies of the page's requests, read within a limit and validated."""

import dataclasses
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PlainValidator, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request

from relume.errors import RelumeError
from relume.pipeline.controls import Controls

MEGABYTE = 1_000_000
_CONTROLS = {field.name for field in dataclasses.fields(Controls)}
Channels = Literal["all", "tone", "structure"]


async def chunks(request: Request, limit: int, refusal: str) -> AsyncIterator[bytes]:
    """A declared length is refused before any of it is read, and an undeclared one as it comes."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, refusal)
    async for chunk in request.stream():
        if (limit := limit - len(chunk)) < 0:
            raise HTTPException(413, refusal)
        yield chunk


async def read_body(request: Request) -> bytes:
    return b"".join([part async for part in chunks(request, MEGABYTE, "The request is over 1 MB.")])


def invalid(name: str, cause: str) -> RelumeError:
    return RelumeError(f"The request's {name} is not valid: {cause}. Reload the page.")


def _controls(values: Any) -> Controls:
    """`Controls` checks the values itself, in the words that the command uses."""
    if not (isinstance(values, dict) and values.keys() <= _CONTROLS):
        raise ValueError("it must be made of Relume's controls")
    return Controls(**values)


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @classmethod
    def parse(cls, body: bytes | str) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            raise invalid(".".join(map(str, first["loc"])) or "body", first["msg"]) from error


class FrameRequest(Schema):
    frame: Annotated[int, Field(ge=0)]


class PresetRequest(Schema):
    controls: Annotated[Controls, PlainValidator(_controls)]


class EditRequest(FrameRequest, PresetRequest):
    model: str


class ExportRequest(PresetRequest):
    model: str
    format: str


class MaskRequest(Schema):
    action: Literal["paint", "invert", "clear", "undo", "redo"]


class InvertRequest(Schema):
    channels: Channels


class Stroke(Schema):
    # x and y, where the first pixel spans 0 to 1
    points: Annotated[list[tuple[FiniteFloat, FiniteFloat]], Field(min_length=1, max_length=20_000)]
    radius: Annotated[FiniteFloat, Field(ge=0.5, le=1000)]
    softness: Annotated[FiniteFloat, Field(ge=0, le=1)]  # the share of the radius that fades
    opacity: Annotated[FiniteFloat, Field(ge=0, le=1)]
    protects: bool  # paints toward 0, and otherwise back toward 1
    channels: Channels
