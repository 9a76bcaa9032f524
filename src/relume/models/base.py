"""What every kind of model has: a name, tensors, a digest and a file format."""

import abc
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from relume.arrays import Array
from relume.errors import RelumeError, is_installed, require
from relume.geometry import Size

Precision = Literal["float", "fp8"]
PRECISIONS: tuple[Precision, ...] = ("float", "fp8")
Shapes = Mapping[str, tuple[int, ...]]
BASIC_CONTROLS = frozenset({"tone", "structure"})
ALL_CONTROLS = BASIC_CONTROLS | {"style", "skin", "auto_mask"}  # that a network can see


def match_shapes(wanted: Shapes, found: Shapes) -> None:
    if odd := sorted(wanted.keys() ^ found.keys()):
        fault = "missing" if odd[0] in wanted else "unknown"
        raise RelumeError(f"Tensor {odd[0][:80]!r} is {fault}.")
    for key, shape in found.items():
        if shape != wanted[key]:
            raise RelumeError(f"Tensor {key} has shape {shape[:8]}, not {wanted[key]}.")


class StoredTensors(NamedTuple):
    """The tensors of an open file."""

    shapes: Shapes
    read_one: Callable[[str], Array]

    def read(self, wanted: Shapes) -> dict[str, Array]:
        """Shapes are checked before any is read, so that an oversized tensor costs no memory."""
        match_shapes(wanted, self.shapes)
        return {key: self.read_one(key) for key in self.shapes}


class Model(abc.ABC):
    """A network and its weights, from `load_model`. Only `name` and `precision` are public.

    Each kind of network is a frozen dataclass that derives from this, and a line in `registry`.
    """

    noun: ClassVar[str]  # what messages call this kind
    format: ClassVar[str]  # these two mark its files
    version: ClassVar[int]
    extra: ClassVar[str] = ""  # the one that running it needs, if any, and the modules from it
    requirements: ClassVar[tuple[str, ...]] = ()

    name: str
    precision: Precision  # what it was trained for, and so its default
    tensors: Mapping[str, Array]
    credits: str
    controls: frozenset[str]  # those that it was trained for

    @classmethod
    @abc.abstractmethod
    def from_file(cls, metadata: Mapping[str, str], tensors: StoredTensors) -> Self: ...

    @abc.abstractmethod
    def metadata(self) -> dict[str, str]:
        """What its file holds beside the tensors, the format and the version."""

    @abc.abstractmethod
    def _definition(self) -> object:
        """All but the tensors that decides its output.

        Job state stores the digest, which hashes the `repr` of this. So the names of the classes
        and fields in it must never change.
        """

    @abc.abstractmethod
    def describe(self, frame: Size) -> dict[str, Any]:
        """What `relume inspect` says of this kind alone, with `field` and `macs` for a frame."""

    def is_runnable(self) -> bool:
        return all(map(is_installed, self.requirements))

    def check_runnable(self) -> None:
        require(self.extra, *self.requirements)

    def digest(self) -> str:
        """A SHA-256 of all that decides the model's output."""
        total = hashlib.sha256(repr(self._definition()).encode())
        for _, tensor in sorted(self.tensors.items()):
            total.update(np.ascontiguousarray(tensor).data)
        return total.hexdigest()

    def identity(self) -> list[Any]:
        """As JSON, what must stay the same for a job to be resumed."""
        return [self.digest()]

    def weights(self) -> dict[str, Array]:
        """Copies of the parameters, in float32."""
        return {key: np.array(t, np.float32, order="C") for key, t in self.tensors.items()}

    def _check_tensors(self, shapes: Shapes) -> None:
        match_shapes(shapes, {key: tensor.shape for key, tensor in self.tensors.items()})
        for key, tensor in self.tensors.items():
            if not self._is_finite(key, tensor):
                raise RelumeError(f"Tensor {key} holds NaN or infinity.")

    def _is_finite(self, key: str, tensor: Array) -> bool:
        if tensor.dtype not in (np.float32, np.float16):
            raise RelumeError(f"Tensor {key} is {tensor.dtype}, not float32 or float16.")
        return bool(np.isfinite(tensor).all())
