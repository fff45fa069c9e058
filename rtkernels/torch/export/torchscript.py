"""Our operators in the `dynamo=False` exporter, whose graph is TorchScript's."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from rtkernels.onnx._form import current_form
from rtkernels.onnx._graph import Graph, dtype_name
from rtkernels.onnx._translation import translation_of
from rtkernels.ops.declaration import Operator

_ATTRIBUTE_SUFFIXES = {
    onnx.AttributeProto.INT: "i",
    onnx.AttributeProto.INTS: "i",
    onnx.AttributeProto.FLOAT: "f",
    onnx.AttributeProto.STRING: "s",
    onnx.AttributeProto.TENSOR: "t",
}


def translate(operator: Operator, context: Any, arguments: Sequence[Any]) -> Any:
    write = translation_of(operator.name, route=arguments[-1].node().s("value"))
    graph = Graph(context.opset, "rtkernels", current_form.get())
    values: dict[str, Any] = {}

    def enter(argument: Any, is_tensor: bool, traced: Any = None) -> Any:
        node = argument.node()
        if node.mustBeNone():
            return None
        if traced and traced.node().kind() == "prim::Constant" and str(traced.type()) == "List[float]":
            return traced.toIValue()  # the exporter has rounded its own copy to float32
        if node.kind() == "prim::ListConstruct":
            return [enter(item, is_tensor) for item in node.inputs()]
        if node.kind() == "onnx::Constant" and not is_tensor:
            return node.s("value") if node.kindOf("value") == "s" else node.t("value").tolist()
        dtype = argument.type().dtype() if isinstance(argument.type(), torch.TensorType) else None
        key = f"input{len(values)}"
        values[key] = argument
        usual = "float32" if is_tensor else "int64"
        kind = (traced or argument).type()  # ONNX's inference may have lost what the trace knew
        shape = kind.varyingSizes() if isinstance(kind, torch.TensorType) else None
        return graph.input(key, usual if dtype is None else str(dtype).removeprefix("torch."), shape or ())

    are_tensors = [kind.startswith("Tensor") for kind in operator.kinds]
    entered = map(enter, arguments, are_tensors, context.original_node.inputs())
    (output,) = _replay(context, graph.finish(write([*entered])), values)
    return output


def _tensor_type(info: onnx.ValueInfoProto) -> Any:
    tensor_type = info.type.tensor_type
    typed = torch.TensorType.get().with_dtype(getattr(torch, dtype_name(tensor_type.elem_type)))
    sizes = [size.dim_value or None for size in tensor_type.shape.dim]
    return typed.with_sizes(sizes) if tensor_type.HasField("shape") else typed


def _replay(context: Any, graph: onnx.GraphProto, values: dict[str, Any]) -> list[Any]:
    declared = {info.name: _tensor_type(info) for info in graph.value_info}
    for node in graph.node:
        inputs = [values[name] for name in node.input]
        if node.op_type == "Loop":
            outputs = _replay_loop(context, node.attribute[0].g, inputs, values)
        else:
            name = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
            outputs = context.op(name, *inputs, outputs=len(node.output), **_attributes(node))
            if node.output[0] in declared:
                outputs.setType(declared[node.output[0]])
        values.update(zip(node.output, outputs if isinstance(outputs, tuple) else [outputs], strict=True))
    return [values[info.name] for info in graph.output]


def _replay_loop(context: Any, body: onnx.GraphProto, inputs: list[Any], values: dict[str, Any]) -> Any:
    output = context.op("Loop", *inputs)
    inner = dataclasses.replace(context, block=output.node().addBlock())
    for info in body.input:
        values[info.name] = inner.block.addInputToBlock().setType(_tensor_type(info))
    for result in _replay(inner, body, values):
        inner.block.registerOutput(result)
    return output.setType(_tensor_type(body.output[-1]))


def _attributes(node: onnx.NodeProto) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        content = onnx.helper.get_attribute_value(attribute)
        if attribute.type == onnx.AttributeProto.TENSOR:
            content = torch.tensor(onnx.numpy_helper.to_array(content))
        elif attribute.type == onnx.AttributeProto.STRING:
            content = content.decode()
        attributes[f"{attribute.name}_{_ATTRIBUTE_SUFFIXES[attribute.type]}"] = content
    return attributes
