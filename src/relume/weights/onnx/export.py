"""The ONNX file: its interface and metadata."""

from onnx import TensorProto, helper

from relume.errors import RelumeError
from relume.network.layout import HEAD_VALUES, LANES
from relume.weights.model import Model, Precision
from relume.weights.onnx.graph import Graph, Value
from relume.weights.onnx.network import head_of
from relume.weights.store import metadata_of

_OPSET, _IR_VERSION = 19, 9  # the first with E4M3
_MAX_PARAMETERS = 500_000_000  # protobuf holds 2 GiB


def to_onnx(model: Model, precision: Precision) -> bytes:
    """`lanes` [batch, height, width, 16] to `head` [batch, height, width, 4], in float32."""
    if (count := sum(tensor.size for tensor in model.tensors.values())) > _MAX_PARAMETERS:
        raise RelumeError(
            f"{model.name} has {count:,} parameters, and one ONNX file holds "
            f"{_MAX_PARAMETERS:,}. Convert a smaller model."
        )
    lanes, head = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "height", "width", count])
        for name, count in (("lanes", LANES), ("head", HEAD_VALUES))
    )
    proto = helper.make_model(
        helper.make_graph([], model.name or "relume", [lanes], [head]),
        producer_name="Relume",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    result = head_of(Value(Graph(proto.graph), lanes.name), model, precision)
    proto.graph.node.append(helper.make_node("Identity", [result.name], [head.name]))
    helper.set_model_props(proto, metadata_of(model) | {"precision": precision})
    return proto.SerializeToString()
