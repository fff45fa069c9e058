"""Our operators in the default exporter."""

import itertools
from collections.abc import Callable
from typing import Any

from onnxscript import evaluator, ir

from rtkernels.onnx._form import current_form
from rtkernels.onnx._graph import Graph, dtype_name
from rtkernels.onnx._translation import translation_of


def translation_for(name: str) -> Callable[..., ir.Value] | None:
    calls = itertools.count()

    def translate(*given: Any) -> Any:  # the exporter reads this annotation
        *arguments, route = given
        write = translation_of(name.removeprefix("rtkernels::"), route)
        return _add_nodes(write, arguments, f"{name.replace('::', '_')}_{next(calls)}")

    return translate if name else None


def _add_nodes(write: Callable[[list[Any]], Any], arguments: list[Any], prefix: str) -> ir.Value:
    recorder: Any = evaluator.default()
    opset = recorder.opset.version
    graph = Graph(opset, prefix, current_form.get())
    outside: dict[str, ir.Value] = {}

    def enter(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [enter(item) for item in argument]
        if not isinstance(argument, ir.Value):
            return argument
        key = f"input{len(outside)}"
        outside[key] = argument
        shape = [size if isinstance(size, int) else None for size in argument.shape or ()]
        return graph.input(key, dtype_name(int(argument.dtype or ir.DataType.INT64)), shape)

    written = ir.serde.deserialize_graph(graph.finish(write(enter(arguments))))
    for placeholder in written.inputs:
        for node, index in tuple(placeholder.uses()):
            node.replace_input_with(index, outside[str(placeholder.name)])
    for node in ir.traversal.RecursiveGraphIterator(written):
        node.version = 1 if node.domain else opset
    output, nodes = written.outputs.pop(), list(written)
    written.remove(nodes)
    recorder.nodes.extend(nodes)
    return output
