"""ONNX nodes written as Python expressions."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from relume.arrays import Array

Operand: TypeAlias = "Value | Array | float | list[int]"


class Graph:
    def __init__(self, proto: GraphProto) -> None:
        self.proto = proto
        self.scope = ""  # prefixes names, so that viewers and profilers show the block
        self._known: dict[str, Value] = {}

    def node(self, op: str, *operands: Operand, **attributes: Any) -> "Value":
        """Add a node, unless the same one is there already."""
        inputs = [self._value(operand).name for operand in operands]
        key = repr((op, inputs, attributes))
        if key not in self._known:
            name = f"{self.scope}/{op}_{len(self.proto.node)}"
            self.proto.node.append(helper.make_node(op, inputs, [name], name, **attributes))
            self._known[key] = Value(self, name)
        return self._known[key]

    def join(self, *parts: "Value | int") -> "Value":
        """A list of integers, of which some are known only at run time."""
        return self.node("Concat", *([p] if isinstance(p, int) else p for p in parts), axis=0)

    def weight(self, values: Array) -> "Value":
        """Stored in half precision where that loses nothing. Runtimes widen it on loading."""
        with np.errstate(over="ignore"):
            halves = values.astype(np.float16)
        if np.array_equal(halves, values):
            return self._constant(halves).op("Cast", to=TensorProto.FLOAT)
        return self._constant(values.astype(np.float32))

    def _constant(self, values: Array) -> "Value":
        name = f"{self.scope}/constant_{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(values, name))
        return Value(self, name)

    def _value(self, operand: Operand) -> "Value":
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, np.ndarray):
            return self.weight(operand)
        if (key := repr(operand)) not in self._known:
            dtype = np.int64 if isinstance(operand, list) else np.float32
            self._known[key] = self._constant(np.array(operand, dtype))
        return self._known[key]


@dataclass(frozen=True)
class Value:
    """A tensor. Beside it a number is a float32 scalar, and a list is int64."""

    graph: Graph
    name: str

    def op(self, op: str, *others: Operand, **attributes: Any) -> "Value":
        return self.graph.node(op, self, *others, **attributes)

    def __add__(self, other: Operand) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Operand) -> "Value":
        return self.op("Sub", other)

    def __rsub__(self, other: Operand) -> "Value":
        return self.graph.node("Sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Operand) -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: Operand) -> "Value":
        return self.op("MatMul", other)

    def reshape(self, *shape: "Value | int") -> "Value":
        """A side of 0 keeps that axis as it is."""
        fixed = [side for side in shape if isinstance(side, int)]
        return self.op("Reshape", fixed if len(fixed) == len(shape) else self.graph.join(*shape))

    def permute(self, *axes: int) -> "Value":
        return self.op("Transpose", perm=axes)

    def side(self, axis: int) -> "Value":
        return self.op("Shape", start=axis, end=axis + 1)
